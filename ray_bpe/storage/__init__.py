"""Files at any fsspec URL, their secrets, and the commit of a result. Nothing here knows of BPE."""
