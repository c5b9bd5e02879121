"""Model code that backends and the reference share. It imports torch, so it runs only in workers."""
