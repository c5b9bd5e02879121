"""Ranks on the nodes of a Slurm allocation. Submitting jobs is in `tools.slurm`."""
