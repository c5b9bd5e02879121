"""Operating-system processes: starting a tree of them, watching it, ending it, and cleaning up after it."""
