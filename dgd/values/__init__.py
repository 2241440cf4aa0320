"""What a value is, whatever its source: when it is missing, and when two are the same."""
