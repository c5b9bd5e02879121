"""For suites: what the speed gate sends. See docs/speed.md."""

from enginegate.harness.speed.workload import Workload

__all__ = ["Workload"]
