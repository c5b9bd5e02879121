"""Operating-system processes: starting a tree of them, watching it, ending it, and cleaning up after it.

nox imports this package before any dependency is installed, so no __init__ on the way to it imports anything.
"""
