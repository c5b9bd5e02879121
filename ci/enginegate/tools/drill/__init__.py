"""Tests the tests: plants defects and runs the ordinary gates, which never learn what was planted."""
