"""The tensorrt backend, and the build and run helpers that it shares with suites."""
