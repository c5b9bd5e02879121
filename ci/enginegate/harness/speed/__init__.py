"""The speed gate, behind the `speed` fixture. See docs/speed.md."""
