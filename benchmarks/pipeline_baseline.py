"""The conftest.py with which pipeline.py takes savings away from a run. The cases and checks stay as they are.

It is kind to the baseline: the controller starts once, and one process serves all of a case's checks in each step.
"""

import os
import shutil

import pytest

from enginegate.run.plugin import FixturePlugin, case_of

WITHOUT = os.environ.get("BENCHMARK_WITHOUT", "").split()
FORGET = """
from enginegate.modeling.reference import reference_worker as worker

worker.release()
worker._answers.clear()
worker.tokenizer_of.cache_clear()
"""


def fixtures_of(config):
    return next(plugin for plugin in config.pluginmanager.get_plugins() if isinstance(plugin, FixturePlugin))


def pytest_collection_finish(session):
    if "processes" in WITHOUT:
        own = fixtures_of(session.config).session
        start = own.pool.get

        def one_at_a_time(*arguments):
            worker = start(*arguments)
            with own.stopwatch("start-up"):
                worker.await_start(timeout=600)
            return worker

        own.pool.get = one_at_a_time


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    if nextitem and case_of(nextitem) is case_of(item):
        return
    session = fixtures_of(item.config).session
    if "processes" in WITHOUT:
        session.pool.close()
    if "artifacts" in WITHOUT:
        if reference := session.pool.running("reference"):
            reference.call("builtins:exec", FORGET, timeout=60)
        shutil.rmtree(session.store.folder("checkpoints"))
