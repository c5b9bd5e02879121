import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from enginegate.plan.case import Case
from enginegate.plan.machine import Machine, described_machine
from enginegate.plan.schema import Model
from enginegate.plan.settings import Settings
from enginegate.plan.shape import Shape
from enginegate.plan.shards import Durations, split

SHAPE = Shape(family="llama", layers=2, heads=2, kv_heads=2, hidden=64, intermediate=64, vocab=64)
THREE_BUILDS = "matrices: [{models: tiny, axes: {dtype: [float32, float16, bfloat16], beams: [1, 2]}}]"
LARGE = """
    models:
      large:
        source: org/large
        shape: {family: llama, layers: 80, heads: 64, kv_heads: 8, hidden: 8192, intermediate: 28672, vocab: 32000}
"""


def case(model, beams=1, tier="pr", shape=SHAPE):
    fields = {"suite": "demo", "model": Model(miniature="llama"), "shape": shape, "tier": tier}
    return Case(id=f"{model}-{beams}", model_name=model, settings=Settings(beams=beams), **fields)


def shard(cli, folder, which, *more):
    done = cli("plan", "--suites", folder, "--tier", "pr", "--json", "--shard", which, *more)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@given(
    st.dictionaries(st.tuples(st.sampled_from("abcdefg"), st.integers(1, 4)), st.integers(1, 900)), st.integers(1, 9)
)
def test_shards_are_complete_balanced_and_keep_builds_whole(times, count):
    cases = [case(*key) for key in times]
    seconds = {one.id: time for one, time in zip(cases, times.values(), strict=True)}
    shards = split(cases, seconds, count)
    assert sorted(one.id for part in shards for one in part) == sorted(seconds)
    builds = {model: sum(time for key, time in times.items() if key[0] == model) for model, _ in times}
    assert sum(len({one.model_name for one in part}) for part in shards) == len(builds)
    assert len(shards) == min(count, len(builds))
    lengths = [sum(seconds[one.id] for one in part) for part in shards]
    assert max(lengths, default=0) - min(lengths, default=0) <= max(builds.values(), default=0)
    assert [part[::-1] for part in split(cases[::-1], seconds, count)] == shards


def test_a_case_with_no_duration_takes_another_tiers_then_its_models_then_its_size():
    known = Durations(seconds={"torch": {"pr": {"a-1": 100}, "smoke": {"a-2": 100}}, "trtllm": {"pr": {"b-1": 9999}}})
    large = case("c", shape=SHAPE.model_copy(update={"hidden": 8192, "layers": 80}))
    seconds = known.of([case("a"), case("a", 2), case("a", 3), case("b"), large], "torch")
    assert [seconds[f"a-{beams}"] for beams in (1, 2, 3)] == [100, 200, 150]
    assert seconds["b-1"] < seconds["c-1"] < 9999


def test_the_committed_durations_decide(cli, suites):
    folder = suites(THREE_BUILDS)
    assert len(shard(cli, folder, "1/2")) == 4
    times = {case["id"]: 900 if case["id"].endswith("-float32") else 1 for case in shard(cli, folder, "1/1")}
    (folder / "durations.json").write_text(Durations(seconds={"torch": {"pr": times}}).text())
    assert [case["id"] for case in shard(cli, folder, "1/2")] == ["demo-tiny-float32", "demo-tiny-float32-beams2"]


def test_automatic_tp_follows_the_declared_machine_and_not_the_runner(cli, suites, monkeypatch):
    folder = suites("matrices: [{models: large, axes: {tp: auto, dtype: [float16, bfloat16]}}]", models=LARGE)
    refused = cli("run", "--suites", folder, "--tier", "pr", "--shard", "1/2")
    assert (refused.returncode, "the same --machine" in refused.stderr) == (2, True)
    on_cpu = shard(cli, folder, "1/2", "--machine", "8xH100")
    monkeypatch.setattr(Machine, "detect", lambda: described_machine("8xL4"))
    assert shard(cli, folder, "1/2", "--machine", "8xH100") == on_cpu
    assert [case["settings"]["tp"] for case in on_cpu] == [4]


def test_a_run_refuses_a_plan_for_another_line(cli, suites, monkeypatch):
    monkeypatch.setattr("enginegate.backends.trtllm.spec.installed_line", lambda: "1.2")
    done = cli("run", "--suites", suites(THREE_BUILDS), "--line", "1.3")
    assert (done.returncode, "but 1.2 is installed" in done.stderr) == (3, True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<<<<<<< HEAD", "not valid JSON"),
        ("[]", "expected a mapping"),
        ('{"version": 2}', "upgrade enginegate"),
        ('{"seconds": {"torch": {"pr": {"a": -1}}}}', "seconds.torch.pr.a"),
        ('{"seconds": {"torch": {"pr": {"a": NaN}}}}', "seconds.torch.pr.a"),
        ('{"seconds": {"torch": {"nighly": {}}}}', "Did you mean 'nightly'"),
    ],
)
def test_a_bad_file_of_durations_is_explained(cli, suites, text, message):
    folder = suites(THREE_BUILDS)
    (folder / "durations.json").write_text(text)
    done = cli("plan", "--suites", folder, "--shard", "1/2")
    assert done.returncode == 2
    assert "durations.json" in done.stderr and message in done.stderr
