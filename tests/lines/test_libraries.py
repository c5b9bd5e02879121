"""The code that workers run, with whichever transformers and ModelOpt are installed. nox runs it for each line."""

import functools
import importlib.metadata

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from enginegate.artifacts import bundled
from enginegate.artifacts.formats import shipped_formats
from enginegate.artifacts.miniatures import CONFIGS, miniature_config
from enginegate.contract import Adapter, Query, ReferenceDevice, Request, Scorer
from enginegate.directions import Observation
from enginegate.errors import Unsupported
from enginegate.gates.quantization import judge_scales
from enginegate.gates.traces import distance
from enginegate.launch.blame import OurLimit
from enginegate.modeling import checkpoint, loading, synthetic
from enginegate.modeling.reference import reference_worker as worker
from enginegate.modeling.reference.model import ReferenceModel
from enginegate.modeling.weights import open_checkpoint
from enginegate.plan.settings import Settings

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore")]
CPU = ReferenceDevice("cpu")
# Its checkpoints name the experts' matrices otherwise than Mixtral's, and ModelOpt has no code of its own for it.
OTHER_FAMILIES = {"olmoe": miniature_config("mixtral") | {"model_type": "olmoe", "num_experts": 4}}
ROPE_LIMITS = {"phi3": 192, "deepseek_v3": 256, "gpt_oss": 256}
WINDOWS = {"mixtral": 96, "gpt_oss": 96, "gemma3": 96}


def with_two_layers(config):
    if "text_config" in config:
        return config | {"text_config": with_two_layers(config["text_config"])}
    kinds = {name: config[name][:2] for name in ("layer_types", "hybrid_override_pattern") if name in config}
    return config | kinds | {"n_layer" if "n_layer" in config else "num_hidden_layers": 2}


@pytest.fixture(scope="module")
def miniature(tmp_path_factory):
    @functools.cache
    def miniature(family):
        folder = tmp_path_factory.mktemp(family)
        config = OTHER_FAMILIES.get(family) or miniature_config(family)
        if family not in transformers.CONFIG_MAPPING:
            pytest.skip(f"transformers {transformers.__version__} has no {family} models")
        synthetic.make_miniature(with_two_layers(config), folder)
        return folder

    return miniature


def text(folder, length=48):
    return worker.facts(folder).passages[0][:length]


def errors(scorer, against=None, adapter=None):
    """At each position, how far the scorer is from another, by default the plain float32 model."""
    tokens = text(scorer.folder)
    asked = Query(tokens, np.zeros((len(tokens), 0), np.int64), likeliest=20)
    (exact,) = worker.score(CPU, against or Scorer(folder=scorer.folder), [asked])
    (other,) = worker.score(CPU, scorer, [Query(tokens, exact.ids, adapter)])
    return distance(other.logprobs, exact.logprobs)


@pytest.mark.parametrize("family", CONFIGS)
def test_every_family_has_slopes_for_the_blocks_of_both_layers(miniature, family):
    exact = Scorer(folder=miniature(family))
    tokens = text(exact.folder, 12)
    narrow = Scorer(folder=exact.folder, dtype="bfloat16", control=True)
    (answer,) = worker.score(CPU, narrow, [Query(tokens, np.array(tokens)[:, None])])
    seen = Observation(tokens=tokens, prompt_length=6, adapter=None, engine=answer.likeliest, control=answer.likeliest)
    slopes = worker.slopes(CPU, exact, [seen], True, ())
    sizes = {one.knob: size for one, size in zip(slopes.directions, slopes.information[0, 0], strict=True)}
    gains = [knob.layer for knob, size in sizes.items() if knob.kind == "gain" and knob.layer is not None and size > 0]
    assert sorted(gains) == ([0, 1] if family == "nemotron_h" else [0, 0, 1, 1])
    assert np.isfinite(slopes.engine).all()


@pytest.mark.parametrize("family", CONFIGS)
def test_the_reference_and_its_controls_score_every_family(miniature, family):
    folder = miniature(family)
    facts, tokens = worker.facts(folder), text(folder, 12)
    assert (facts.start, facts.end_tokens, facts.has_chat_template) == ((1,), (2, 5), True)
    assert (facts.rope_limit, facts.window) == (ROPE_LIMITS.get(family), WINDOWS.get(family))

    (generated,) = worker.generate(CPU, Scorer(folder=folder), [Request(tokens, 4)], ())
    query = Query(tokens + generated.tokens[:-1], np.array(generated.tokens)[:, None], likeliest=1)
    (answer,) = worker.score(CPU, Scorer(folder=folder), [query])
    assert tuple(answer.ids[:, 1]) == generated.tokens

    assert 0 < np.median(errors(Scorer(folder=folder, control=True))) < 1e-4
    assert 1e-3 < np.median(errors(Scorer(folder=folder, dtype="bfloat16", attention="eager", control=True))) < 0.3
    int8, int4 = (errors(Scorer(folder=folder, round_to_nearest=True, quant=q)) for q in ("int8_wo", "int4_awq"))
    assert 0 < 5 * np.median(int8) < np.median(int4)
    fp8_cache = Scorer(folder=folder, round_to_nearest=True, kv_cache="fp8")
    if family in ("qwen3_next", "lfm2") and importlib.metadata.version("transformers").startswith("4."):
        with pytest.raises(OurLimit, match="hybrid model's KV cache"):
            errors(fp8_cache)
    else:
        assert 1e-3 < np.median(errors(fp8_cache)) < np.median(int4)


@pytest.mark.parametrize("family", ["mixtral", "phimoe"])
def test_near_ties_between_experts_are_routed_the_other_way(miniature, family):
    assert errors(Scorer(folder=miniature(family), near_tie=0.05)).max() > 0.05
    assert errors(Scorer(folder=miniature(family), near_tie=1e-7)).max() < 1e-4


@pytest.mark.parametrize("family", ["llama", "phi3", "gpt2", "mixtral"])
def test_adapters_load_whole_and_only_while_they_are_asked_for(miniature, tmp_path, family):
    scorer = Scorer(folder=miniature(family))
    synthetic.make_adapters(scorer.folder, (), 1, 0, "float32", tmp_path)
    synthetic.make_prompt_adapter(scorer.folder, tmp_path)
    for folder in sorted(tmp_path.iterdir()):
        assert worker.stray_keys(CPU, scorer, Adapter(folder.name, folder)) == []
        assert np.median(errors(scorer, adapter=Adapter(folder.name, folder))) > 0.05
    assert errors(Scorer(folder=scorer.folder, weights_only=True)).max() < 1e-5


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_a_streamed_model_scores_as_a_resident_one(miniature, tmp_path, family):
    scorer = Scorer(folder=miniature(family))
    synthetic.make_adapters(scorer.folder, (), 1, 0, "float32", tmp_path)
    tokens = text(scorer.folder)
    queries = [Query(tokens, np.array(tokens)[:, None], one) for one in (None, Adapter("one", tmp_path / "adapter0"))]
    worker.release()
    streamed = worker.score(ReferenceDevice("cpu", memory_bytes=1), scorer, queries)
    assert worker.memory()[0]
    resident = ReferenceModel(scorer, CPU)
    for query, answer in zip(queries, streamed, strict=True):
        assert abs(answer.logprobs - resident.answer(scorer, query).logprobs).max() < 1e-4


@pytest.fixture
def saturating_fp8(monkeypatch):
    """On a CPU with torch 2.9, ModelOpt turns a value beyond FP8's range into NaN. A GPU's kernel clamps it."""
    from modelopt.torch.quantization import tensor_quant

    rounded = tensor_quant.fp8_eager

    def saturated(values, amax):
        return rounded(values if amax is None else values.clamp(-amax, amax), amax)

    monkeypatch.setattr(tensor_quant, "fp8_eager", saturated)


# These come last, because ModelOpt patches the classes that it quantizes.
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", Settings(quant="fp8", kv_cache="fp8")),
        ("llama", Settings(quant="int4_awq")),
        ("llama", Settings(quant="w4a8_awq")),
        ("llama", Settings(quant="int8_wo")),
        ("phi", Settings(quant="int8_sq")),
        ("phi3", Settings(kv_cache="fp8")),
        ("mixtral", Settings(quant="fp8")),
        ("mixtral", Settings(quant="int4_awq")),
        ("phimoe", Settings(quant="fp8")),
        ("olmoe", Settings(quant="fp8")),
    ],
    ids=lambda value: value.label() if isinstance(value, Settings) else value,
)
@pytest.mark.usefixtures("saturating_fp8")
def test_an_export_is_simulated_as_modelopt_computes_it(miniature, tmp_path, monkeypatch, family, settings):
    from modelopt.torch.export import unified_export_hf as exporter

    folder, fuse, logits = miniature(family), exporter.requantize_resmooth_fused_llm_layers, []
    tokens, calibration = text(folder, 8), bundled.calibration_text()[:1]
    release = importlib.metadata.version("nvidia-modelopt").rpartition(".")[0]

    def watched(model):
        """The export's first step changes the scales, so ModelOpt's answer is taken after it."""
        fuse(model)
        caches = [module for name, module in model.named_modules() if name.endswith("_bmm_quantizer")]
        for quantizer in caches:
            if quantizer.is_enabled and release in ("0.37", "0.42"):
                quantizer.amax = quantizer.amax.clamp_min(448)  # these export no KV scale below 1
        logits.append(model(torch.tensor([tokens])).logits[0])

    monkeypatch.setattr(exporter, "requantize_resmooth_fused_llm_layers", watched)
    if settings.quant == "int8_wo" and release == "0.37":
        with pytest.raises(Unsupported, match="no int8_wo recipe"):
            checkpoint.make_checkpoint(folder, settings, "cpu", (), tmp_path)
        return
    checkpoint.make_checkpoint(folder, settings, "cpu", calibration, tmp_path)
    assert shipped_formats(tmp_path) == (settings.quant, settings.kv_cache)
    if settings.quant:
        stored = load_file(folder / "model.safetensors")
        matrices = {key for key, weight in stored.items() if ".layers." in key and weight.ndim == 2}
        routers = {key for key in matrices if key.endswith(".gate.weight")}
        assert {name for name, weight in open_checkpoint(tmp_path).weights.items() if weight.grid} == matrices - routers
    assert loading.encode(loading.load_tokenizer(tmp_path), "A word") == worker.encode(folder, ["A word"])[0]

    scorer, (theirs,) = Scorer(folder=folder, export=tmp_path, kv_cache=settings.kv_cache), logits
    ours, original = (ReferenceModel(one, CPU).logits(tokens, 8) for one in (scorer, Scorer(folder=folder)))
    # At some of the first positions, no value has yet fallen on the other side of a rounding boundary.
    assert ((ours - theirs).abs().mean(dim=1) / (original - theirs).abs().mean(dim=1)).min() < 0.02
    finding = judge_scales(
        *worker.audit_export(CPU, scorer, folder, worker.encode(folder, calibration)), from_source=True
    )
    assert finding.outcome == "passed", finding


def test_an_export_that_modelopt_lacks_is_refused_in_plain_words(miniature, tmp_path):
    calibration = bundled.calibration_text()[:1]
    with pytest.raises(Unsupported, match=r"ModelOpt cannot export a phimoe model as .*int4_awq"):
        checkpoint.make_checkpoint(miniature("phimoe"), Settings(quant="int4_awq"), "cpu", calibration, tmp_path)


def test_nvfp4_is_read_and_rounded_as_modelopt_packs_it(monkeypatch, tmp_path):
    """ModelOpt calibrates NVFP4 only on CUDA, but packs a matrix anywhere."""
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))  # 0.37 asks even on a CPU
    weight = torch.randn(32, 64, generator=torch.Generator().manual_seed(0))
    packed, scale, second = NVFP4QTensor.quantize(weight.clone(), 16)
    theirs = packed.dequantize(torch.float32, scale=scale, double_scale=second, block_sizes={-1: 16})
    stored = {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": second}
    save_file({f"layer.{name}": tensor for name, tensor in stored.items()}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    matrix = open_checkpoint(tmp_path).weights["layer.weight"]
    torch.testing.assert_close(matrix.values(), theirs)
    torch.testing.assert_close(matrix.grid.nearest(weight), theirs)
