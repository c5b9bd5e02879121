"""The test module behind `enginegate check`: every standard check, under its own name."""

from enginegate import checks

globals().update(checks.every())
