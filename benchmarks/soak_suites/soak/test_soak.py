"""What soak.py interrupts: a build under the store's lock, and two real ranks that litter. Each check signs off."""

import os
from pathlib import Path

import pytest

from enginegate.gates import probes


def sign(request):
    with Path("finished").open("a") as finished:
        print(request.node.name, file=finished)


def test_build_and_collectives(engine, case, request):
    session = engine.context.session
    worker = session.pool.get("soak", 2, {})
    session.store.get("soak", {"case": case.id}, lambda out: worker.call("soak_ranks:build", out, timeout=60))
    assert worker.call("soak_ranks:litter_and_add", os.environ["SOAK_RUN"], timeout=60) == [2, 2]
    sign(request)


@pytest.mark.cases(where=lambda case: os.environ.get("SOAK_ENGINE") and case.settings.beams == 1)
def test_real_engine(engine, reference, request):
    reference.judge(engine.run(probes.stopping())).require()
    sign(request)
