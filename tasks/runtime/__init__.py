"""What all tasks share: retries, batching, Dask, progress and the state of live runs."""
