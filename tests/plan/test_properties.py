"""Matrix expansion and sharding on generated suites, against a plain enumeration."""

import itertools

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from enginegate.artifacts.sources import shape_of
from enginegate.plan.machine import Machine
from enginegate.plan.planner import Planner

# The first value of each is its default. The miniatures have 4 heads, so TP 3 is impossible.
AXES = {"dtype": ["float32", "float16", "bfloat16"], "tp": [1, 2, 3], "beams": [1, 4], "block_reuse": [True, False]}
DEFAULTS = {axis: values[0] for axis, values in AXES.items()}
SOME = {axis: st.lists(st.sampled_from(values), min_size=1, max_size=4) for axis, values in AXES.items()}
MODELS = st.lists(st.sampled_from(["a", "b"]), min_size=1, max_size=2)
MATCH = st.fixed_dictionaries({}, optional=SOME | {"model": MODELS}).filter(bool)
MATRIX = st.fixed_dictionaries(
    {
        "models": MODELS,
        "axes": st.fixed_dictionaries({}, optional=SOME),
        "exclude": st.lists(MATCH, max_size=2),
        "tier": st.sampled_from(["pr", "nightly"]),
    }
)
RULE = st.fixed_dictionaries({"when": MATCH, "set": st.sampled_from([{"beams": 1}, {"dtype": "float16"}, {"tp": 2}])})
SUITE = st.fixed_dictionaries(
    {"matrices": st.lists(MATRIX, min_size=1, max_size=3), "rules": st.lists(RULE, max_size=2)}
)


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    folder = tmp_path_factory.mktemp("suites")
    (folder / "models.yaml").write_text("models: {a: {miniature: llama}, b: {miniature: phi}}")

    def plan(tier, **suites):
        for name, suite in suites.items():
            (folder / name).mkdir(exist_ok=True)
            (folder / name / "suite.yaml").write_text(yaml.safe_dump(suite, sort_keys=False))
        planner = Planner(
            folder, tier=tier, backend="torch", machine=Machine(), shape_of=shape_of, refusal=lambda _: None
        )
        return planner.plan(list(suites))

    return plan


def enumerated(suite, tiers):
    def holds(match, cell):
        return all(cell[axis] in values for axis, values in match.items())

    found = set()
    for matrix, values in itertools.product(suite["matrices"], itertools.product("ab", *AXES.values())):
        cell = ruled = dict(zip(["model", *AXES], values, strict=True))
        for rule in suite["rules"]:
            ruled = ruled | rule["set"] if holds(rule["when"], ruled) else ruled
        wanted = {axis: [value] for axis, value in DEFAULTS.items()} | matrix["axes"] | {"model": matrix["models"]}
        excluded = any(holds(match, cell) or holds(match, ruled) for match in matrix["exclude"])
        if matrix["tier"] in tiers and holds(wanted, cell) and not excluded and ruled["tp"] != 3:
            found.add(tuple(ruled.values()))
    return found


def rows(plan):
    return [(case.model_name, *(getattr(case.settings, axis) for axis in AXES)) for case in plan.cases]


def pairs(rows):
    return {pair for row in rows for pair in itertools.combinations(enumerate(row), 2)}


@settings(max_examples=60)
@example(
    {
        "matrices": [{"models": ["a"], "axes": {"beams": [1, 4]}, "exclude": [{"tp": [2]}], "tier": "pr"}],
        "rules": [{"when": {"beams": [4]}, "set": {"tp": 2}}],
    }
)
@given(SUITE)
def test_nightly_is_every_legal_cell_once_and_pr_keeps_every_pair(plan, suite):
    nightly, pr = plan("nightly", one=suite), plan("pr", one=suite)
    assert sorted(rows(nightly)) == sorted(enumerated(suite, ("pr", "nightly")))
    assert len({case.id for case in nightly.cases}) == len(nightly.cases)
    assert {case.id for case in pr.cases} <= {case.id for case in nightly.cases}
    assert pairs(rows(pr)) == pairs(enumerated(suite, ("pr",)))


@settings(max_examples=30)
@given(SUITE)
def test_the_order_of_matrices_axes_and_values_changes_no_id(plan, suite):
    turned = [
        matrix | {"axes": {axis: values[::-1] for axis, values in reversed(matrix["axes"].items())}}
        for matrix in reversed(suite["matrices"])
    ]
    before, after = plan("nightly", one=suite), plan("nightly", one=suite | {"matrices": turned})
    assert [case.id for case in before.cases] == [case.id for case in after.cases]


@settings(max_examples=20)
@given(SUITE, SUITE, st.sampled_from(["pr", "nightly"]), st.integers(1, 7))
def test_shards_that_plan_on_their_own_are_disjoint_and_complete(plan, one, two, tier, count):
    shards = [plan(tier, one=one, two=two).shard(index, count) for index in range(1, count + 1)]
    whole = [case.id for case in plan(tier, one=one, two=two).cases]
    assert sorted(case.id for shard in shards for case in shard.cases) == sorted(set(whole))
    assert all(case.suite in shard.suites for shard in shards for case in shard.cases)
