"""What is built on top of a run: CI pipelines, `init`, containers, the drill, `repro` and Slurm submission."""
