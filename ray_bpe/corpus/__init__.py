"""Reading a corpus: from the paths that a user gives to batches of valid UTF-8 documents."""
