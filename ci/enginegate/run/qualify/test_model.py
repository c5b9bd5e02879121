"""The test module behind `enginegate check`: every standard check, under its own name."""

from enginegate.checks import standard
from enginegate.harness.checks import CHECKS

globals().update({f"test_{check.name}": standard(check.name) for check in CHECKS})
