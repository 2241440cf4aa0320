"""Named, typed columns that are read piece by piece, and how they become rows."""
