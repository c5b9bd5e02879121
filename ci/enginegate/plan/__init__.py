"""From YAML to cases. Nothing here starts a process or imports a model library."""
