"""What compiled code shares: machine operations, arrays of strings, and hash tables."""
