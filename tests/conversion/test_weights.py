"""The list of config keys and tensors in which a copy differs from its reference."""

import itertools
import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from tests.formats import writers
from tests.gguf_models import folder_for, rewritten

from enginegate.errors import SetupError
from enginegate.harness import artifacts
from enginegate.harness.deferring import RecordedCase
from enginegate.harness.differences import differences
from enginegate.harness.pending import ScalesQuestion
from enginegate.modeling.conversion import changes, weights
from enginegate.modeling.loading import load_model
from enginegate.tools.drill import gguf_files

DOWN = "model.layers.2.mlp.down_proj.weight"
SQUARE = "model.layers.1.self_attn.q_proj.weight"
NORM = "model.norm.weight"
HEAD = "lm_head.weight"
EMBEDDING = "model.embed_tokens.weight"
WEAKER = f"{DOWN} is 0.93 times the reference's"
OTHER_EPSILON = "config key rms_norm_eps is 0.001, and the reference's is 1e-06"
YARN = {"factor": 4.0, "original_max_position_embeddings": 256}


def compare(copy, reference, seconds=60):
    return weights.compare_checkpoints(copy, reference, seconds)


def weaken(tensors):
    tensors[DOWN] *= 0.93


def stored_as(*dtypes):
    def convert(tensors):
        for name, dtype in itertools.product(tensors, dtypes):
            tensors[name] = tensors[name].to(dtype)

    return convert


@pytest.mark.parametrize(
    "dtypes",
    [(torch.bfloat16,), (torch.float16,), (torch.bfloat16, torch.float32), (torch.bfloat16, torch.float16)],
    ids=str,
)
def test_another_precision_is_no_difference_and_hides_none(llama, edited, dtypes):
    rounded = edited(llama, stored_as(*dtypes), dtype="bfloat16")
    assert compare(rounded, llama) == []
    assert compare(llama, rounded) == []
    assert compare(edited(edited(llama, weaken), stored_as(*dtypes)), llama) == [WEAKER]


def test_other_shards_and_pytorch_files_are_no_difference(llama, edited, tmp_path):
    load_model(llama, "float32").save_pretrained(tmp_path / "shards", max_shard_size="3MB")
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 1
    assert compare(tmp_path / "shards", llama) == []
    old = edited(llama, weaken)
    constants = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(32)}
    torch.save(load_file(old / "model.safetensors") | constants, old / "pytorch_model.bin")
    (old / "model.safetensors").unlink()
    assert compare(old, llama) == [WEAKER]


def test_tying_is_a_difference_only_if_the_values_differ(llama, edited):
    tied = edited(llama, lambda tensors: tensors.pop(HEAD), tie_word_embeddings=True)
    untied = edited(llama, lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].clone()}))
    assert compare(tied, untied) == []
    assert compare(untied, tied) == []
    assert compare(edited(untied, tie_word_embeddings=True), tied) == []
    key, tensor = compare(tied, llama)
    assert key == "config key tie_word_embeddings is true, and the reference's is false"
    assert tensor.startswith(f"{HEAD} differs by ")


def test_tensors_that_transformers_renames_or_joins_are_still_compared(open_case, edited):
    original = open_case("mixtral").artifacts.source
    fused = edited(original)
    tensors = load_model(original, "float32").state_dict()
    tensors["model.layers.1.mlp.experts.down_proj"][3] *= 2
    assert tensors.keys() != load_file(original / "model.safetensors").keys()
    save_file(tensors, fused / "model.safetensors")
    assert compare(fused, original) == ["model.layers.1.mlp.experts.down_proj[3] is 2 times the reference's"]


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        (DOWN, lambda values: values.mul_(1.002), "is 1.002 times the reference's"),
        (DOWN, lambda values: values[64:128].neg_(), "is -1 times the reference's in rows 64 to 127"),
        (DOWN, lambda values: values[:, :64:2].mul_(2), "is 2 times the reference's in 32 of its 512 columns"),
        (DOWN, lambda values: values[:, :64].add_(values[:, 64:128] / 3), "differs by 33% in columns 0 to 63"),
        (DOWN, lambda values: values[200, 7].mul_(1.5), "differs by 50% in row 200 and column 7"),
        (DOWN, lambda values: values[255].zero_(), "is zero in row 255"),
        (DOWN, lambda values: values[3, :2].fill_(torch.nan), "is NaN or infinite in 2 of its values"),
        (NORM, lambda values: values.add_(1), "is the reference's plus 1"),
        (SQUARE, lambda values: values.copy_(values.T.clone()), "is the reference's transposed"),
    ],
)
def test_a_sentence_says_how_a_tensor_differs(llama, edited, monkeypatch, name, change, words):
    monkeypatch.setattr(changes, "_VALUES_AT_ONCE", 50_000)  # so that a matrix has several blocks
    assert compare(edited(llama, lambda tensors: change(tensors[name])), llama) == [f"{name} {words}"]


def test_the_most_telling_come_first(llama, edited):
    def spoil(tensors):
        weaken(tensors)
        tensors[SQUARE] *= 2
        tensors[HEAD] = tensors[HEAD][:1000]
        tensors["model.norm.bias"] = tensors.pop(NORM)

    assert compare(edited(llama, spoil, rms_norm_eps=1e-3), llama) == [
        OTHER_EPSILON,
        f"{HEAD} has the shape [1000, 256], and the reference's has [1024, 256]",
        f"{NORM} is missing",
        f"{SQUARE} is 2 times the reference's",
        WEAKER,
        "model.norm.bias is not in the reference",
    ]


def test_a_long_list_is_cut(llama, edited):
    found = compare(edited(llama, lambda tensors: [tensor.mul_(2) for tensor in tensors.values()]), llama)
    assert found[20:] == ["and 19 more tensors differ"]


def test_when_time_runs_out_the_tensors_whose_samples_differ_have_been_read(llama, edited, monkeypatch):
    copy = edited(llama, weaken)
    read = []
    value = weights.Deferred.value
    monkeypatch.setattr(weights.Deferred, "value", lambda tensor: read.append(tensor) or value(tensor))
    monkeypatch.setattr(weights, "time", SimpleNamespace(monotonic=lambda: len(read) / 2))  # a second for each pair
    assert compare(copy, llama, seconds=10) == [WEAKER, "time ran out, so 29 of 39 tensors were not compared in full"]


def test_a_configuration_that_is_only_spelled_otherwise_is_no_difference(llama, edited):
    original = edited(llama, rope_parameters={"rope_type": "yarn", "rope_theta": 500.0, **YARN})
    older = {"rope_theta": 500, "rope_scaling": {"type": "yarn", "beta_fast": 32, **YARN}}
    copy = edited(llama, **older, torch_dtype="float16", transformers_version="4.40.0", _name_or_path="elsewhere")
    config = json.loads((copy / "config.json").read_text())
    for key in ("rope_parameters", "dtype", "head_dim", "mlp_bias", "hidden_act"):
        del config[key]
    (copy / "config.json").write_text(json.dumps(config))
    assert compare(copy, original) == []
    assert compare(edited(copy, rope_theta=250), original) == [
        "config key rope_parameters.rope_theta is 250, and the reference's is 500"
    ]
    assert compare(edited(copy, rope_scaling=older["rope_scaling"] | {"factor": 2.0}), original)[0] == (
        "config key rope_parameters.factor is 2, and the reference's is 4"
    )


def test_a_nested_key_is_named_by_its_path(open_case, edited):
    original = open_case("gemma3").artifacts.source
    text = json.loads((original / "config.json").read_text())["text_config"]
    text["layer_types"][2] = "full_attention"
    assert compare(edited(original, text_config=text | {"dtype": "float16"}), original) == [
        'config key text_config.layer_types[2] is "full_attention", and the reference\'s is "sliding_attention"'
    ]


def test_what_a_quantizer_has_changed_is_left_out(llama, edited, tmp_path):
    writers.awq(llama, tmp_path / "awq")
    assert compare(edited(tmp_path / "awq", lambda tensors: tensors[NORM].mul_(2)), llama) == [
        f"{NORM} is 2 times the reference's",
        "quantization changes 36 of the tensors, so those are left to the scales gate",
    ]


def test_a_gguf_file_differs_only_in_what_it_states(llama, tmp_path):
    gguf_files.write(llama, "F16", tmp_path)
    file = tmp_path / gguf_files.FILE
    assert compare(folder_for(file), llama) == []
    halved = rewritten(file, tmp_path / "halved.gguf", {"llama.rope.freq_base": 5000.0})
    assert compare(folder_for(halved), llama) == [
        "config key rope_parameters.rope_theta is 5000, and the reference's is 10000"
    ]


def test_what_cannot_be_read_is_said_and_the_rest_is_compared(llama, edited):
    copy = edited(llama, rms_norm_eps=1e-3)
    file = copy / "model.safetensors"
    file.write_bytes(b"cut short")
    damaged = f"the tensors could not be compared: {file} is damaged. Download or save it again."
    assert compare(copy, llama) == [OTHER_EPSILON, damaged]
    file.unlink()
    assert compare(copy, llama) == [OTHER_EPSILON, f"the tensors were not compared, since {copy} holds no weights"]
    tensor, problem = compare(edited(llama, weaken, model_type="unheard_of"), llama)
    assert tensor == WEAKER
    assert problem.startswith("the config keys could not be compared: ")


@pytest.fixture
def at_hand(open_case):
    """A case whose models have been found, as they have been once a check has failed."""

    def at_hand(*models, **fields):
        context = open_case(*models, **fields)
        context.artifacts.resolve_models()
        return context

    return at_hand


def test_a_case_is_compared_once(at_hand, llama, edited):
    copy = edited(llama, weaken)
    context = at_hand(copy, llama)
    assert differences(context) == [WEAKER]
    shutil.rmtree(copy)
    assert differences(context) == [WEAKER]


def test_an_engines_folder_is_compared_if_it_is_a_checkpoint(at_hand, llama, edited):
    engine = edited(llama, weaken)
    assert differences(at_hand(llama, engine=str(engine))) == [WEAKER]
    (engine / "model.safetensors").rename(engine / "rank0.engine")
    assert differences(at_hand(edited(llama, weaken), llama, engine=str(engine))) == []


def test_nothing_is_fetched_or_asked_without_two_checkpoints(open_case, at_hand, llama, edited, monkeypatch):
    contexts = [at_hand(llama), at_hand(llama, llama), open_case(edited(llama, weaken), llama)]
    monkeypatch.delattr(artifacts, "locate")
    for context in contexts:
        monkeypatch.setattr(context, "ask_reference", None)
        assert differences(context) == []


def test_a_recorded_case_compares_only_the_folders_that_were_found_for_it(open_case, session, llama, edited):
    copy = edited(llama, weaken)
    case = open_case(copy, llama).case
    with_engine = replace(case, engine=str(copy))
    assert differences(RecordedCase(session, case, llama, [])) == []
    assert differences(RecordedCase(session, with_engine, llama, [])) == []
    question = ScalesQuestion(export=copy, source=llama)
    assert differences(RecordedCase(session, with_engine, llama, [question])) == [WEAKER]


def test_a_lost_worker_gives_a_sentence_and_no_error(at_hand, llama, edited, monkeypatch):
    def lose(*_):
        raise SetupError("the reference failed\nits log")

    context = at_hand(edited(llama), llama)
    monkeypatch.setattr(context, "ask_reference", lose)
    assert differences(context) == ["the checkpoints could not be compared: the reference failed"]
