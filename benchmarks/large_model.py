"""`enginegate check` of a Llama 3.1 8B shape with random weights, in BF16 and in FP8, with the time of each stage.

python benchmarks/large_model.py [--rehearse] [--keep DIR]

Needs a GPU of 80 GB and 26 GB of disk. Making the model is not timed. `--rehearse` shrinks it to run anywhere.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from enginegate.artifacts.miniatures import miniature_config

LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
}
RUNS = {"BF16": ["--dtype=bfloat16"], "FP8": ["--dtype=bfloat16", "--quant=fp8", "--kv-cache=fp8"]}
STAGES = ("start-up", "store", "build", "load", "generate", "reference", "control")


def make_model(config: dict, out: Path, dtype: str = "bfloat16") -> None:
    with ProcessPoolExecutor(1) as apart:  # so that it gives the GPU back
        apart.submit(_write_model, config, out, dtype).result()


def write_tokenizer(config: dict, out: Path) -> None:
    """The miniatures' tokenizer, with made-up words for the rest of the vocabulary."""
    from enginegate.modeling.synthetic import make_miniature

    make_miniature(miniature_config("llama"), out)
    (out / "model.safetensors").unlink()
    tokenizer = json.loads((out / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab |= {f"Ġword{index}": index for index in range(len(vocab), config["vocab_size"])}
    (out / "tokenizer.json").write_text(json.dumps(tokenizer))


def _write_model(config: dict, out: Path, dtype: str) -> None:
    import torch
    import transformers

    write_tokenizer(config, out)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"), torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config), dtype=getattr(torch, dtype)
        )
        for name, weight in model.named_parameters():
            # Logits as spread out as a trained model's, and layers that each add a little to the residual.
            gain = 0.25 if name.endswith(("o_proj.weight", "down_proj.weight")) else 1
            if "lm_head" in name:
                gain = 2.5
            if weight.ndim == 2:
                weight.normal_(std=1 if "embed" in name else gain / weight.shape[1] ** 0.5)
    model.save_pretrained(out, max_shard_size="4GB")
    print(f"{model.num_parameters() / 1e9:.2f} billion parameters", flush=True)


def main(config: dict, scratch: Path, flags: list[str]) -> int:
    make_model(config, scratch / "model")
    os.sync()
    rows = []
    status = 0
    for name, settings in RUNS.items():
        command = ["enginegate", "check", str(scratch / "model"), "--backend=torch", f"--out={scratch / name}"]
        variables = os.environ | {"ENGINEGATE_CACHE": str(scratch / "store")}
        started = time.monotonic()
        status |= subprocess.run([sys.executable, "-m", *command, *settings, *flags], env=variables).returncode
        seconds = time.monotonic() - started
        stages = Counter[str]()
        checks = json.loads((scratch / name / "summary.json").read_text())["cases"]
        for check in checks:
            stages.update(check.get("stages", {}))
        passed = f"{sum(check['outcome'] == 'passed' for check in checks)} of {len(checks)}"
        times = [*(stages[stage] for stage in STAGES), seconds - stages.total(), seconds]
        rows.append(f"{name:6}{passed:>10}" + "".join(f"{spent:10.1f}" for spent in times))
    print(f"{'':6}" + "".join(f"{title:>10}" for title in ("passed", *STAGES, "other", "total")), *rows, sep="\n")
    return status


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--keep", type=Path, help="a new folder for the model, the store and the reports")
    given = parser.parse_args()
    shape = miniature_config("llama") | ({"vocab_size": 2048} if given.rehearse else LLAMA_8B)
    with contextlib.nullcontext(given.keep) if given.keep else tempfile.TemporaryDirectory() as folder:
        sys.exit(main(shape, Path(folder).resolve(), ["--tier=smoke" if given.rehearse else "--require=gpu"]))
