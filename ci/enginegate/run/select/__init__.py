"""Chooses the cases of one job: by CI runner, by shard, and by what has changed in git."""
