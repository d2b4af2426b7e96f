"""Turn records into rows, wherever that runs: in the live lane, a shard or a cluster worker."""
