"""The speed gate. See docs/speed.md."""

from enginegate.speed.workload import Workload

__all__ = ["Workload"]
