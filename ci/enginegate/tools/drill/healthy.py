"""The mix of healthy runs in which false alarms are counted."""

import itertools
import random
import shutil
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from enginegate.artifacts.sources import shape_of
from enginegate.backends.torch.spec import TORCH
from enginegate.plan.settings import Settings
from enginegate.tools.drill.catalogue import DEEP_DEEPSEEK, DEEP_QWEN3, DEFECTS, MODELS, SMOLLM2, behind_vllm
from enginegate.tools.drill.trial import Trial

_DENSE = ("mini-llama", "mini-phi", "mini-phi3", "mini-gpt2", "mini-gptj", "mini-glm")
_MODELS_OF_KIND = {
    "routed": ("mini-mixtral", "mini-phimoe"),
    "newer_routed": ("mini-qwen3_moe", "mini-deepseek_v3", "mini-gpt_oss"),
    "hybrid": ("mini-qwen3_next", "mini-nemotron_h", "mini-lfm2"),
}
_HALF = ("float16", "bfloat16")
_KINDS = {
    "smollm2": 2,
    "onnx": 3,
    "compiled": 2,
    "routed": 3,
    "newer_routed": 2,
    "hybrid": 2,
    "deep": 1,
    "split": 2,
    "quantized": 3,
    "adapters": 1,
    "changed": 1,
    "plain": 3,
}
"""Of every 25 runs, so many are of each kind."""
_KIND_STRIDE = 7
"""Steps through those 25. It shares no factor with 25, so it meets each once, and a short drill gets several kinds."""
_LAYOUTS = {"mini-llama": ({"tp": 2}, {"pp": 2}), "mini-mixtral": ({"pp": 2}, {"tp": 2}, {"tp": 2, "ep": 2})}
"""The ways in which a split run may lay out these models."""
_OTHER_LAYOUTS = ({"tp": 2},)
_GGUF_TYPES = {"F16": None, "Q8_0": "int8_wo", "Q4_0": "int4_awq"}
"""Each GGUF type, and the nearest recipe of its width."""
_RUNS_TO_A_SERVED_ROUND = 100
"""For each so many healthy runs begun, llama-server serves two models in each GGUF type."""
_ON_VLLM = (
    ("pythia-14m", "float32"),
    (SMOLLM2, "bfloat16"),
    ("mini-llama", "bfloat16"),
    ("pythia-70m", "float32"),
    (SMOLLM2, "float16"),
    ("mini-gpt2", "float16"),
    ("mini-llama", "float32"),
)
_VLLM_CHUNK = 256
"""The long prompts cross it and the sampled ones do not. On a CPU, vLLM 0.32 dies when it splits a seeded prompt."""
WRONG_ON_VLLM = "with_long_rope"
"""With this feature vLLM is not healthy: it takes the long factors everywhere, and ignores `attention_factor`."""
# conda-forge's llama.cpp is slow in half precision, so the larger model is mostly served from an F32 file.
_ON_LLAMA_SERVER = (
    (SMOLLM2, "F32"),
    ("mini-llama", "F16"),
    ("mini-llama", "Q8_0"),
    (SMOLLM2, "Q8_0"),
    ("mini-llama", "F32"),
)


def healthy_runs(count: int, seed: int) -> Iterator[Trial]:
    """Runs of the kinds in `_KINDS`. Run n is the same whatever the count, and every run has a seed of its own."""
    kinds = [kind for kind, share in _KINDS.items() for _ in range(share)]
    # SmolLM2 runs as it does under each planted defect, so a catch there is not the setting's doing.
    planted = dict.fromkeys((trial.feature, trial.settings) for trial in DEFECTS if trial.model_name == SMOLLM2)
    twins = itertools.cycle(planted)
    deep = itertools.cycle((DEEP_QWEN3, DEEP_DEEPSEEK))
    for number in range(count):
        kind = kinds[number * _KIND_STRIDE % len(kinds)]
        draw = random.Random(f"{seed} {number}")
        if kind == "smollm2":
            feature, settings = next(twins)
            trial = Trial(name="", model_name=SMOLLM2, model=MODELS[SMOLLM2], settings=settings, feature=feature)
        elif kind == "deep":
            name = next(deep)
            trial = Trial(name="", model_name=name, model=MODELS[name], settings=Settings(dtype="bfloat16"))
        else:
            trial = _draw_supported(kind, draw)
        yield replace(trial, name=f"healthy{number}-{kind}", seed=draw.randrange(2**31))


def served_runs(count: int, seed: int) -> Iterator[Trial]:
    """llama.cpp's runs, if it is installed. They are numbered apart, so the others are the same on every machine."""
    if not (shutil.which("llama-server") and shutil.which("llama-quantize")):
        return
    rounds = range(0, count, _RUNS_TO_A_SERVED_ROUND)
    for number, (_, name, kind) in enumerate(itertools.product(rounds, ("mini-llama", SMOLLM2), _GGUF_TYPES)):
        yield Trial(
            name=f"served{number}-{kind}",
            model_name=name,
            model=MODELS[name],
            settings=Settings.model_validate({"dtype": "float16", "quant": _GGUF_TYPES[kind]}),
            gguf=kind,
            arithmetic="llama.cpp",
            seed=random.Random(f"{seed} served {number}").randrange(2**31),
        )


def runs_on_servers(count: int, seed: int) -> Iterator[Trial]:
    """Two runs on vLLM for each on llama-server. Run n is the same whatever the count."""
    # vLLM first serves each model as it does under a planted defect, so a catch there is not the setting's doing.
    planted = {(trial.model_name, trial.feature, trial.settings): trial for trial in behind_vllm()}
    twins = [replace(trial, defect=None, edit=None) for trial in planted.values() if trial.feature != WRONG_ON_VLLM]
    others = itertools.cycle(_ON_VLLM)
    files = itertools.cycle(_ON_LLAMA_SERVER)
    for number in range(count):
        draw = random.Random(f"{seed} servers {number}")
        features: dict[str, Any] = {"prefill_chunk": draw.choice((0, 64)), "block_reuse": draw.choice((True, False))}
        if number % 3 == 2:
            name, kind = next(files)
            settings = Settings.model_validate(features | {"dtype": "float16", "quant": _GGUF_TYPES.get(kind)})
            trial = Trial(
                name=kind, model_name=name, model=MODELS[name], settings=settings, gguf=kind, arithmetic="llama.cpp"
            )
        elif twins:
            trial = replace(twins.pop(0), name="vllm")
        else:
            name, dtype = next(others)
            if features["prefill_chunk"]:
                features["prefill_chunk"] = _VLLM_CHUNK
            settings = Settings.model_validate(features | {"dtype": dtype})
            trial = Trial(
                name="vllm", model_name=name, model=MODELS[name], settings=settings, vllm=True, arithmetic="vLLM"
            )
        yield replace(trial, name=f"healthy{number}-{trial.name}", seed=draw.randrange(2**31))


def _draw_supported(kind: str, draw: random.Random) -> Trial:
    """Draw runs of this kind until the torch backend supports one."""
    while True:
        trial = _draw(kind, draw)
        if not TORCH.unsupported(shape_of(trial.model), trial.settings):
            return trial


def _draw(kind: str, draw: random.Random) -> Trial:
    """A random model and settings, changed to suit the kind. A seed's runs depend on the order of these draws."""
    name = draw.choice(_MODELS_OF_KIND.get(kind, (*_DENSE, "pythia-14m")))
    settings: dict[str, Any] = {
        "dtype": draw.choice(("float32", *_HALF, *_HALF)),
        "attention": draw.choice(("fused", "fused", "eager")),
        "beams": draw.choice((1, 2, 4)),
        "max_batch_size": draw.choice((3, 8, 16, 16)),
        "prefill_chunk": draw.choice((0, 0, 48)),
    }
    how: dict[str, Any] = {}
    if kind == "onnx":
        name = draw.choice(("mini-llama", "mini-gpt2", "pythia-14m"))
        settings["dtype"] = "float32"
        settings["attention"] = "fused"
        how = {"alteration": "enginegate.tools.drill.arithmetic:onnx_runtime", "arithmetic": "ONNX Runtime"}
    elif kind == "compiled":
        name = draw.choice(("mini-llama", "mini-phi"))
        settings["dtype"] = draw.choice(_HALF)
        settings["attention"] = "fused"
        how = {"alteration": "enginegate.tools.drill.arithmetic:compiled", "arithmetic": "torch.compile"}
    elif kind == "split":
        name = draw.choice(("mini-llama", "mini-phi", "mini-mixtral", "pythia-14m"))
        settings |= draw.choice(_LAYOUTS.get(name, _OTHER_LAYOUTS))
    elif kind == "quantized":
        settings["quant"] = draw.choice(("fp8", "fp8", "int8_wo", "int8_sq", "int4_awq"))
        settings["kv_cache"] = draw.choice((None, "fp8")) if name != "pythia-14m" else None
    elif kind == "adapters":
        settings["lora"] = 3
        settings["quant"] = draw.choice((None, "fp8"))
    elif kind == "changed":
        name = draw.choice(("mini-llama", "mini-phi", "pythia-14m"))
        how = {"edit": draw.choice(("resharded", "permuted", "widened"))}
    if name == "pythia-14m":
        settings["dtype"] = "float32"  # in half precision its gate is blind, which the tests show
    return Trial(name="", model_name=name, model=MODELS[name], settings=Settings(**settings), **how)
