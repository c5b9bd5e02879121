"""The direction gate on large shapes with random weights: what it costs, and what it sees in a deep mixture.

python benchmarks/direction.py cost|qwen3_moe|deepseek_v3 [--rehearse] [--keep DIR]

cost:    `check` of a Llama 3.1 8B shape with the `pr` probes, resident and with --reference-memory 10. It sets the time
         of the reference and the control in the direction check against their time in all the others.
others:  `check` in bfloat16 of a 48-layer mixture of that family: healthy, and with one layer's routed experts 25% too
         strong. Both run at once.

It needs a GPU of 80 GB, and 17 GB of disk. `--rehearse` shrinks the models to run anywhere.
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

from large_model import LLAMA_8B, make_model, write_tokenizer

from enginegate.artifacts.miniatures import miniature_config

MIXTURE = {"hidden_size": 1024, "intermediate_size": 2048, "moe_intermediate_size": 128, "num_experts_per_tok": 8}
FAMILIES = {
    "qwen3_moe": {"num_experts": 64, "num_attention_heads": 16, "num_key_value_heads": 4},
    "deepseek_v3": {"q_lora_rank": 256, "kv_lora_rank": 256, "num_attention_heads": 8, "num_key_value_heads": 8},
}
DEEPSEEK_EXPERTS = 0.7
"""Its router's weights sum to 2.5. This size puts the control about 0.9 nats off, and at 1 it is 1.6 nats off."""
FAULTY_LAYER = 26
TOO_STRONG = 1.25


def check(scratch: Path, name: str, *arguments: str) -> tuple[int, list[dict]]:
    """The exit code and the checks of one run. Each has leases of its own, so that runs can share the GPU."""
    command = [sys.executable, "-m", "enginegate", "check", "--backend=torch", "--dtype=bfloat16", *arguments]
    own = {"ENGINEGATE_CACHE": str(scratch / "store"), "ENGINEGATE_LEASES": str(scratch / f"leases-{name}")}
    done = subprocess.run([*command, f"--out={scratch / name}"], env=os.environ | own)
    return done.returncode, json.loads((scratch / name / "summary.json").read_text())["cases"]


def is_direction(result: dict) -> bool:
    return result["name"].startswith("test_direction")


def reference_seconds(result: dict) -> float:
    return sum(result.get("stages", {}).get(stage, 0) for stage in ("reference", "control"))


def cost(scratch: Path, rehearse: bool) -> bool:
    model = scratch / "model"
    make_model(miniature_config("llama") | ({"vocab_size": 2048} if rehearse else LLAMA_8B), model)
    flags = [str(model), "--tier=smoke" if rehearse else "--require=gpu"]
    met = True
    for name, more in (("resident", []), ("streamed", [f"--reference-memory={0.001 if rehearse else 10}"])):
        code, results = check(scratch, name, *flags, *more)
        added = sum(reference_seconds(result) for result in results if is_direction(result))
        first, *others = [reference_seconds(result) for result in results if not is_direction(result)]
        without = first + sum(others)
        print(
            f"== {name}: exit {code}. Reference and control take {without:.1f} s without the direction check (of which "
            f"{first:.1f} s in the first check, which loads them) and {without + added:.1f} s with it: "
            f"{1 + added / without:.2f} times",
            flush=True,
        )
        judged = [result["outcome"] for result in results if is_direction(result)] == ["passed"]
        met &= code == 0 and judged and added <= without
    return met


def write_mixture(config: dict, healthy: Path, faulty: Path) -> None:
    """Every matrix keeps its input's size, so that rounding flips routes and its effects grow with depth."""
    import torch
    import transformers

    write_tokenizer(config, healthy)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"), torch.no_grad():
        settings = transformers.AutoConfig.for_model(**config)
        model = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16)
        for name, weight in model.named_parameters():
            if weight.ndim > 1:
                gain = 2.5 if "lm_head" in name else 1
                weight.normal_(std=1 if "embed" in name else gain / weight.shape[-1] ** 0.5)
            if name.endswith("experts.down_proj") and config["model_type"] == "deepseek_v3":
                weight *= DEEPSEEK_EXPERTS
        shutil.copytree(healthy, faulty)
        model.save_pretrained(healthy)
        model.model.layers[FAULTY_LAYER].mlp.experts.down_proj *= TOO_STRONG
        model.save_pretrained(faulty)
    print(f"{model.num_parameters() / 1e9:.2f} billion parameters", flush=True)


def deep(scratch: Path, family: str, rehearse: bool) -> bool:
    config = miniature_config(f"deep_{family}") | ({} if rehearse else MIXTURE | FAMILIES[family])
    healthy = scratch / "healthy-model"
    faulty = scratch / "faulty-model"
    with ProcessPoolExecutor(1) as apart:  # so that it gives the GPU back
        apart.submit(write_mixture, config, healthy, faulty).result()
    flags = ["--tier=smoke", "--beams=1", *([] if rehearse else ["--require=gpu"])]
    with ThreadPoolExecutor() as both:
        healthy_run = both.submit(check, scratch, "healthy", str(healthy), *flags)
        faulty_run = both.submit(check, scratch, "faulty", str(faulty), f"--reference={healthy}", *flags)
    for name, (code, results) in (("healthy", healthy_run.result()), ("faulty", faulty_run.result())):
        findings = [finding for result in results for finding in result.get("findings", ())]
        noise = max(finding["figures"].get("control", 0) for finding in findings if finding["gate"] == "fidelity")
        print(f"== {family}, {name}: exit {code}; the control is up to {noise:.2f} nats off")
        print(*(finding["summary"] for finding in findings if finding["gate"] == "direction"), flush=True)
    code, results = faulty_run.result()
    named = [
        (result["suspects"][0]["layer"], result["suspects"][0]["block"]) for result in results if result.get("suspects")
    ]
    return healthy_run.result()[0] == 0 and code == 1 and set(named) == {(FAULTY_LAYER, "mlp")}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["cost", *FAMILIES])
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="work in this folder, and leave it")
    arguments = parser.parse_args()
    with contextlib.nullcontext(arguments.keep) if arguments.keep else tempfile.TemporaryDirectory() as folder:
        if arguments.what == "cost":
            target_met = cost(Path(folder), arguments.rehearse)
        else:
            target_met = deep(Path(folder), arguments.what, arguments.rehearse)
    print(f"== the target is met: {target_met}")
    sys.exit(0 if target_met else 1)
