"""What a team needs for a pipeline of its own: the files of `enginegate init`, JSON Schemas and the image."""
