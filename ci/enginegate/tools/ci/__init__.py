"""`enginegate ci`: from the plan to CI jobs, and to the pipeline files of GitLab and GitHub."""
