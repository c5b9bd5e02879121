"""Checks of how an engine behaves as a service. Suites import them from `enginegate.runtime`."""
