"""Build language-model engines, run them and judge them against a reference."""
