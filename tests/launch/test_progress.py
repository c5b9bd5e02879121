from types import SimpleNamespace

import pytest

from enginegate.launch.process import progress
from enginegate.launch.process.progress import Progress, Usage

IDLE = Usage(traffic=10**6, memory=2**30)


def silences(monkeypatch, usages):
    """The silence after each of these samples, which are taken a second apart."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    watched = Progress(iter(usages).__next__, logs=[])
    found = []
    for _ in usages:
        clock.now += 1
        found.append(watched.silence())
    return found


def test_what_the_ranks_did_before_the_call_is_no_progress(monkeypatch):
    assert silences(monkeypatch, [IDLE, IDLE, IDLE]) == [1, 2, 3]


@pytest.mark.parametrize("later", [IDLE._replace(traffic=10**6 + 1), IDLE._replace(memory=2**31)])
def test_traffic_or_a_large_change_in_memory_is_progress(monkeypatch, later):
    assert silences(monkeypatch, [IDLE, later, later]) == [1, 0, 1]


def test_small_changes_in_memory_add_up(monkeypatch):
    growing = [IDLE._replace(memory=IDLE.memory + step * 10 * 2**20) for step in range(3)]
    assert silences(monkeypatch, growing) == [1, 2, 0]
