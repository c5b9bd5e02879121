"""Build language-model engines, run them and judge them against a reference."""

__version__ = "0.1.0"
