"""Tiles of rows and the mathematics on them. Knows nothing of dask or files."""
