"""Model code that backends and the reference share. It imports torch, so it runs only in workers."""

INT4_GROUPS = (128, 64, 32)
"""How many INT4 weights may share a scale. The first that divides every layer's width is used."""
