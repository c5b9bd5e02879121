"""From the plan to CI jobs: runners, shards, what changed, and the files of GitLab and GitHub."""
