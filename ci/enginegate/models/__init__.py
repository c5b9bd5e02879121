"""Finding models and reading what they say about themselves, without loading them."""
