"""The runs of --gains, --layers and --ladder, and what the drill makes of their results."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from enginegate.gates.verdict import Finding, Verdict
from enginegate.harness import checks
from enginegate.tools.drill import table
from enginegate.tools.drill.gains import RUNGS, gain_runs, ladder_runs
from enginegate.tools.drill.layer_faults import KINDS, layer_runs
from enginegate.tools.drill.rivals import RIVALS
from enginegate.tools.drill.trial import TrialResult, run_trial

OLD_RUN = {"id": "a", "name": "a", "defect": "Wrong", "model": "m", "settings": "bfloat16", "arithmetic": "shared"}


def result(outcome="alarm", suspect=None, **fields):
    suspects = [{"layer": suspect[0], "block": suspect[1]}] if suspect else []
    return TrialResult(**OLD_RUN | {"layer": 3, "block": "mlp"} | fields, outcome=outcome, suspects=suspects)


def test_gains_are_at_distinct_seeded_places_which_are_the_same_behind_vllm():
    runs = list(gain_runs("mini-llama", 8, seed=1))
    assert len({run.place for run in runs}) == len({run.id for run in runs}) == 8
    assert {run.arguments[2] for run in runs} == {0.95, 1.05}
    assert runs[:3] == list(gain_runs("mini-llama", 3, seed=1)) != list(gain_runs("mini-llama", 3, seed=2))
    assert [run.arguments for run in gain_runs("mini-llama", 8, seed=1, vllm=True)] == [run.arguments for run in runs]


def test_defects_of_one_layer_take_the_kinds_in_turn_and_never_touch_a_file():
    runs = list(layer_runs("mini-llama", 10 * len(KINDS), seed=1))
    assert Counter(run.name.partition("-")[0] for run in runs) == dict.fromkeys(KINDS, 10)
    assert runs[:5] == list(layer_runs("mini-llama", 5, seed=1)) != list(layer_runs("mini-llama", 5, seed=2))
    assert not any(run.edit for run in runs)
    assert {run.place.layer for run in runs if run.model_name == "mini-deepseek_v3"} == {1, 2, 3}


def test_the_ladder_has_the_unchanged_engine_and_every_rung_at_each_place():
    unchanged, *rungs = ladder_runs("mini-llama", seed=1)
    assert not unchanged.defect and not unchanged.alteration
    assert len({run.id for run in rungs}) == len({(run.place, run.change) for run in rungs}) == 4 * len(RUNGS)
    assert all(run.arguments == (run.place.layer, run.place.block, 1 - run.change) for run in rungs)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--quick --gains 9", "has only 8 blocks"),
        ("--quick --layers 0", "no run is selected"),
        ("--servers --ladder", "do not take --servers"),
        ("org/model --gains 2", "take no MODEL"),
    ],
)
def test_flags_that_do_not_fit_are_refused(cli, flags, words):
    done = cli("drill", *flags.split())
    assert done.returncode == 2 and words in done.stderr


@pytest.mark.parametrize(
    ("outcomes", "check", "only_direction"),
    [
        ({"first": "inconclusive", "direction": "failed", "last": "inconclusive"}, "direction", True),
        ({"first": "passed", "direction": "failed", "last": "failed"}, "direction", False),
        ({"first": "passed", "direction": "passed", "last": "failed"}, "last", False),
    ],
)
def test_a_run_keeps_its_first_alarm_and_learns_if_only_the_direction_check_has_one(
    session, monkeypatch, outcomes, check, only_direction
):
    def scripted(name):
        def judge(engine, reference):
            if outcomes[name] == "failed":
                engine.context.check.suspects = [{"layer": 1, "block": name}]
            figures = {"worst_share": 0.5} if name == "direction" else {}
            return Verdict([Finding(name, outcomes[name], "", figures)])

        return checks.Check(name, judge)

    monkeypatch.setattr(checks, "CHECKS", [scripted(name) for name in outcomes])
    run = run_trial(session, next(gain_runs("mini-llama", 1, seed=0)), compare=False)
    assert (run.outcome, run.check, run.only_direction) == ("alarm", check, only_direction)
    assert (run.suspects, run.closest_direction) == ([{"layer": 1, "block": check}], 0.5)


def test_the_table_counts_first_suspects_among_the_defects_that_were_caught():
    runs = [
        result(suspect=(3, "mlp"), only_direction=True),
        result(suspect=(3, "attention")),
        result(suspect=(None, "mlp")),
        result(),
        result("quiet"),
    ]
    text = table.markdown([replace(run, series="layers") for run in runs])
    assert "| **4 of 5** | 3 of 5 |" in text
    assert "| 4 | 1 (25%) | 2 (50%) | 1 (25%) |" in text
    assert "| caught | layer 3, attention (**wrong**) |" in text


def test_each_series_is_held_to_its_own_target():
    right = result(suspect=(3, "mlp"), series="layers")
    missed, unnamed = result("quiet", series="layers"), result(series="layers")
    assert table.exit_code([right] * 17 + [unnamed] * 3 + [missed] * 5) == 0
    assert table.exit_code([right] * 16 + [unnamed] * 4) == 1
    assert table.exit_code([right] * 19 + [result(suspect=(4, "mlp"), series="layers")]) == 1
    assert table.exit_code([missed]) == 1
    assert table.exit_code([result()] * 100 + [result("quiet", series="gains")]) == 1
    assert table.exit_code([result("quiet", series="ladder")]) == 0
    assert table.exit_code([result(series="ladder", defect=None)]) == 1


def test_the_ladder_gives_the_change_from_which_on_every_one_is_detected():
    def rung(change, outcome, rivals, **fields):
        return result(outcome, series="ladder", change=change, rivals=dict(zip(RIVALS, rivals, strict=True)), **fields)

    text = table.markdown(
        [
            rung(0.0, "quiet", (False, True, False), defect=None, layer=None),
            rung(0.5, "alarm", (True, True, False)),
            rung(0.01, "quiet", (True, True, False)),
            rung(0.05, "alarm", (False, True, True), only_direction=True),
            rung(0.2, "alarm", (False, True, True)),
            rung(1.0, "broke", (False, False, False)),
        ]
    )
    assert "| layer 3, MLP | m | 4 of 9 | 5% | 20% | 50% | 1% † | none |" in text
    assert "| no alarm | no alarm | no alarm | **alarm** | no alarm |" in text
    assert "Healthy runs" not in text


def test_an_earlier_releases_results_merge_with_new_ones(cli):
    Path("old.json").write_text(json.dumps({"schema": 1, "runs": [OLD_RUN | {"outcome": "alarm"}]}))
    healthy = result("quiet", defect=None, closest_direction=0.4)
    table.save([result(suspect=(3, "mlp"), only_direction=True), healthy], Path("new"))
    done = cli("drill", "--merge", "old.json", "new/drill.json")
    assert done.returncode == 0
    text = Path("reports/drill.md").read_text()
    assert "| missed | layer 3, MLP |" in text and "| **2 of 2** | 1 of 2 |" in text
    assert "at most 40% of a limit" in text


@pytest.mark.integration
@pytest.mark.slow
def test_vllm_serves_an_edited_copy_that_is_deleted_afterwards(program, session, tmp_path, monkeypatch):
    program("vllm")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    trial = next(gain_runs("mini-llama", 1, seed=0, vllm=True))
    run = run_trial(session, replace(trial, arguments=(1, "mlp", 0.0)), compare=False)
    session.loader.end_engine()
    assert (run.outcome, run.gate) == ("alarm", "fidelity"), run.detail
    assert not list(tmp_path.glob("enginegate-drill-*"))
