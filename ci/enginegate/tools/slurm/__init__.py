"""`enginegate run --slurm`: submits shards as job arrays, waits for them, and merges their reports."""
