"""Who counts which unit of a run: this process, shards or a Dask cluster."""
