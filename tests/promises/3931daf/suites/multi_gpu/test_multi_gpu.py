import pytest

from enginegate.gates import probes


def test_each_rank_holds_only_its_share(engine):
    engine.evidence().require()


def test_generation_matches_reference(engine, reference):
    reference.judge(engine.run(probes.ragged_batch())).require()


@pytest.mark.cases(where=lambda case: case.settings.beams > 1)
def test_beams_match_reference(engine, reference):
    reference.judge(engine.run(probes.beams())).require()


@pytest.mark.cases(where=lambda case: case.tier != "smoke")
@pytest.mark.parametrize("probe", probes.TRIGGERS, ids=lambda probe: probe.__name__)
def test_trigger(engine, reference, probe):
    reference.judge(engine.run(probe())).require()


@pytest.mark.cases(where=lambda case: case.tasks)
def test_task_accuracy(engine, reference):
    reference.judge_accuracy(engine).require()
