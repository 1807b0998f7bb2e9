"""From the paths that a user gives to batches of valid UTF-8 documents."""
