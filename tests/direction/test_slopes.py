"""The reference's knobs and their slopes, in this process."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from enginegate.artifacts.miniatures import CONFIGS, miniature_config
from enginegate.contract import Adapter, Query, ReferenceDevice, Scorer
from enginegate.directions import Change, Direction, Knob, Observation
from enginegate.modeling import synthetic
from enginegate.modeling.direction.blocks import blocks_of
from enginegate.modeling.reference import reference_worker as worker

RESIDENT = ReferenceDevice("cpu")
CAPPED = ReferenceDevice("cpu", memory_bytes=1)
SEQUENCES = [tuple(np.random.default_rng(length).integers(10, 1000, length).tolist()) for length in (9, 22, 24)]


@pytest.fixture(autouse=True)
def fresh_worker():
    yield
    worker.release()
    worker._answers.clear()


def observe(exact, adapter=None, engine=None):
    """The float16 control's scores against the bfloat16 one's, or against those of `engine`."""
    queries = [Query(tokens, np.array(tokens)[:, None], adapter) for tokens in SEQUENCES]
    narrow = replace(exact, dtype="bfloat16", control=True)
    engines = worker.score(RESIDENT, engine or narrow, queries)
    controls = worker.score(RESIDENT, replace(narrow, dtype="float16"), queries)
    return [
        Observation(tokens=tokens, prompt_length=6, adapter=adapter, engine=one.likeliest, control=other.likeliest)
        for tokens, one, other in zip(SEQUENCES, engines, controls, strict=True)
    ]


def assert_streamed_equals_resident(exact, adapter=None):
    observations = observe(exact, adapter)
    resident = worker.slopes(RESIDENT, exact, observations, True, ())
    worker.release()
    streamed = worker.slopes(CAPPED, exact, observations, True, ())
    assert worker.memory()[0]
    assert streamed.directions == resident.directions
    for name in ("engine", "control"):
        noise = np.sqrt(getattr(resident, f"{name}_scatter"))
        assert (abs(getattr(streamed, name) - getattr(resident, name)) <= 0.05 * noise + 1e-3).all()
    blocks = {one.knob.layer for one in resident.directions if one.knob.kind == "gain"}
    assert blocks == {None, 0, 1, 2, 3}
    return resident


@pytest.mark.parametrize("family", ["gpt_oss", "nemotron_h"])
def test_slopes_taken_a_layer_at_a_time_equal_those_of_the_whole_graph(open_case, family):
    assert_streamed_equals_resident(Scorer(folder=open_case(family).artifacts.source))


@pytest.mark.integration
@pytest.mark.parametrize("family", CONFIGS)
def test_so_they_do_in_every_family_with_an_adapter(tmp_path, family):
    synthetic.make_miniature(miniature_config(family), tmp_path / "model")
    synthetic.make_adapters(tmp_path / "model", (), 1, 0, "float32", tmp_path)
    slopes = assert_streamed_equals_resident(Scorer(folder=tmp_path / "model"), Adapter("one", tmp_path / "adapter0"))
    assert Direction(Knob("adapter scale", None, "adapter")) in slopes.directions


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_streamed_model_is_read_once_on_the_way_there_and_once_on_the_way_back(open_case, bytes_read, family):
    exact = Scorer(folder=open_case(family).artifacts.source)
    observations = observe(exact)
    worker.release()
    worker.slopes(CAPPED, exact, observations, False, ())
    bytes_read.clear()
    worker.slopes(CAPPED, exact, observations, False, ())
    assert max(count / part.nbytes for part, count in bytes_read.items()) == 2


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_each_slope_is_what_a_small_turn_of_its_knob_does(open_case, family):
    exact = Scorer(folder=open_case(family).artifacts.source)
    observations = observe(exact)
    slopes = worker.slopes(RESIDENT, exact, observations, True, ())
    sizes = slopes.engine_scatter[:, 2].sum(axis=0)
    # Of each kind, the direction that does the most, and a step along it that stands well out of float32's rounding.
    best = {slopes.directions[column].knob.kind: column for column in np.argsort(sizes)}
    assert len(best) >= 14
    information = slopes.information[:, 2].sum(axis=0)
    steps = {kind: 1 / information[column] ** 0.5 for kind, column in best.items()}
    changes = [
        Change(slopes.directions[column].knob, steps[kind], (slopes.directions[column].part,), "decode")
        for kind, column in best.items()
    ]
    before, *afters = worker.try_changes(RESIDENT, exact, observations, [None, *changes], True)
    weights = 1 / (np.square(before).mean(axis=(1, 2)) + 1e-8)
    for (kind, column), after in zip(best.items(), afters, strict=True):
        measured = weights @ (before[:, 0] * (before - after)[:, 0]).sum(axis=1) / steps[kind]
        assert measured == pytest.approx(slopes.engine[:, 2, column].sum(), abs=0.05 * sizes[column] ** 0.5), kind


@pytest.mark.parametrize("family", CONFIGS)
def test_every_block_is_found_once_and_nothing_else_is(family):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**miniature_config(family)))
    blocks = Counter(block.layer for block in blocks_of(model))
    assert blocks == dict.fromkeys(range(4), 1 if family == "nemotron_h" else 2)


@pytest.mark.parametrize("family", ["qwen3_moe", "gemma3"])
def test_a_turned_gain_is_the_model_with_that_gain(open_case, edited, family):
    def stronger(weights):
        for name, weight in weights.items():
            if ".1.mlp.experts." in name and "down_proj" in name:
                weight *= 1.25
            elif name.endswith("language_model.model.layers.1.post_feedforward_layernorm.weight"):
                weight.copy_(1.25 * (1 + weight) - 1)

    exact = Scorer(folder=open_case(family).artifacts.source)
    observations = observe(exact, engine=Scorer(folder=edited(exact.folder, stronger), control=True))
    change = Change(Knob("gain", 1, "mlp"), 0.25)
    before, after = worker.try_changes(RESIDENT, exact, observations, [None, change], False)
    assert abs(before[:, 0]).max() > 0.1
    assert abs(after[:, 0]).max() < 1e-3


@pytest.mark.parametrize(
    ("config", "change"),
    [
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 5000.0}}, ("rotary base", -np.log(2) * 31 / 32)),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}, ("rotary speed", -0.5)),
        ({"rms_norm_eps": 1e-1}, ("epsilon", 1e5 - 1)),
    ],
    ids=lambda value: value[0] if isinstance(value, tuple) else "",
)
def test_a_turned_knob_is_the_model_with_that_fault(llama, edited, config, change):
    exact = Scorer(folder=llama)
    observations = observe(exact, engine=Scorer(folder=edited(llama, **config), control=True))
    kind, amount = change
    knob = Knob(kind, None, "norm" if kind == "epsilon" else "attention")
    before, after = worker.try_changes(RESIDENT, exact, observations, [None, Change(knob, amount)], False)
    assert abs(before[:, 0]).max() > 0.1
    assert abs(after[:, 0]).max() < 1e-3
