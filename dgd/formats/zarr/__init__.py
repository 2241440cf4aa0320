"""Reading and writing zarr."""
