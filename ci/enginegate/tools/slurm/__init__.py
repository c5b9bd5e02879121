"""`enginegate run --slurm`: submits shards as job arrays, waits for them, and merges their reports."""

DEFAULT_MINUTES = 60
"""A shard's time limit, where --time gives none."""
