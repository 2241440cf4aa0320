"""Plans a pass over a source, runs it on dask and merges the results."""
