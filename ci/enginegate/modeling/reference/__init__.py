"""The reference and control models. They run in a worker of their own, which never loads an engine."""
