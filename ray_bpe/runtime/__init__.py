"""Workers, as Ray actors or as threads, and the tasks that they run. Nothing here knows of BPE."""
