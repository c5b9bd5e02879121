"""Slurm: submitting shards as job arrays, and finding the nodes of the job that we run in."""
