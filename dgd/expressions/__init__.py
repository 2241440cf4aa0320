"""Row-wise expressions, which are parsed into a tree and never run as code."""
