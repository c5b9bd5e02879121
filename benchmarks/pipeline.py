"""The time to a verdict: enginegate, against the same cases and checks done upstream's way.

python benchmarks/pipeline.py [--small] [--sample N] [--only STEP ...] [--keep DIR]

Every step is a real `enginegate run` of the bundled tests, from an empty store, and must give the same outcomes.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import yaml

from enginegate.artifacts.miniatures import miniature_config
from enginegate.artifacts.sources import locate
from enginegate.modeling.synthetic import make_miniature
from enginegate.plan.planner import cover_pairs
from enginegate.plan.suite import read_catalogue

HERE = Path(__file__).resolve().parent
FAMILIES = ("llama", "phi", "gpt2")
MORE_FAMILIES = ("phi3", "glm")
PRECISIONS = ("float32", "float16", "bfloat16")
RECIPES = ("int8_wo", "int8_sq", "int4_awq")
PRETRAINED = "pythia-14m"
KERNELS = ("fused", "eager")
WORK = ("build", "load", "generate", "reference", "control")
# Python's bytecode and ModelOpt's CUDA kernels are compiled once on a machine, which no step should pay for.
WARM_UP = """import torch, enginegate.cli.run, enginegate.backends.torch.backend
import enginegate.modeling.reference.reference_worker
import modelopt.torch.export, modelopt.torch.quantization.extensions as e
torch.cuda.is_available() and e.get_cuda_ext()"""
# Each adds one saving to the step before. The words are what pipeline_baseline.py takes away.
STEPS = {
    "baseline": ("a fresh process for each step of each case", "processes artifacts", "--jobs=1"),
    "warm": ("warm workers", "artifacts", "--jobs=1"),
    "shared": ("shared builds and references", "", "--jobs=1"),
    "enginegate": ("cases side by side", "", "--jobs=0"),
}


@dataclass(frozen=True)
class Timed:
    """One run's wall time, and the checks in its summary.json."""

    seconds: float
    checks: list[dict]

    def stages(self) -> Counter[str]:
        total = Counter[str]()
        for check in self.checks:
            total.update(check.get("stages", {}))
        return total

    def outcomes(self) -> dict[str, str]:
        return {check["name"]: check["outcome"] for check in self.checks}

    def unpassed(self) -> list[str]:
        return [name for name, outcome in self.outcomes().items() if outcome != "passed"]

    def cases(self) -> int:
        return len({check["case"] for check in self.checks})


def matrices(families: tuple[str, ...], wide: bool) -> dict[str, list[dict]]:
    """For each bundled suite, the configurations that its tests run on."""

    def product(**axes: tuple) -> list[dict]:
        return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]

    beams = (1, 2, 4) if wide else (1, 4)
    # In half precision Pythia's own noise leaves the gate inconclusive.
    pretrained = product(model=("pythia",), dtype=("float32",), attention=KERNELS, beams=beams)
    return {
        "single_gpu": product(model=families, dtype=PRECISIONS, attention=KERNELS, beams=beams) + pretrained,
        "fp8": product(model=families, dtype=PRECISIONS[1:] if wide else ("bfloat16",), quant=("fp8",)),
        "quantization": product(model=families, dtype=PRECISIONS[1:] if wide else ("float16",), quant=RECIPES),
    }


def write_suites(folder: Path, models: Path, chosen: dict[str, list[dict]]) -> Path:
    folder.mkdir()
    catalogue = {model.name: {"source": str(model)} for model in models.iterdir()}
    catalogue["pythia"] = yaml.safe_load((HERE.parent / "suites/models.yaml").read_text())["models"][PRETRAINED]
    (folder / "models.yaml").write_text(yaml.safe_dump({"models": catalogue}))
    shutil.copy(HERE / "pipeline_baseline.py", folder / "conftest.py")
    for suite, cases in chosen.items():
        if cases:
            (folder / suite).mkdir()
            shutil.copy(HERE.parent / "suites" / suite / f"test_{suite}.py", folder / suite)
            (folder / suite / "suite.yaml").write_text(yaml.safe_dump({"parallel": True, "smoke": cases}))
    return folder


def run(scratch: Path, name: str, suites: Path, without: str, *flags: str, store: str | None = None) -> Timed:
    out = scratch / "reports" / name
    variables = {"ENGINEGATE_CACHE": str(scratch / "stores" / (store or name)), "BENCHMARK_WITHOUT": without}
    command = [sys.executable, "-m", "enginegate", "run", "--backend=torch", f"--suites={suites}", f"--out={out}"]
    started = time.monotonic()
    done = subprocess.run([*command, *flags], env=os.environ | variables, capture_output=True, text=True)
    seconds = time.monotonic() - started
    if done.returncode:
        print(f"{name} did not pass:\n{done.stdout[-3000:]}{done.stderr}")
    timed = Timed(seconds, json.loads((out / "summary.json").read_text())["cases"])
    stages = ", ".join(f"{stage} {spent:.1f}" for stage, spent in timed.stages().most_common())
    print(f"{name}: {timed.cases()} cases, {len(timed.checks)} checks, {seconds:.1f} s ({stages})", flush=True)
    return timed


def sampled(whole: dict[str, list[dict]], size: int) -> dict[str, list[dict]]:
    """From each suite in proportion, since quantized cases cost more."""
    total = sum(map(len, whole.values()))
    chance = random.Random(0)
    return {suite: chance.sample(cases, max(1, round(size * len(cases) / total))) for suite, cases in whole.items()}


def scaled_up(sample: Timed, whole: dict[str, list[dict]]) -> float:
    """Each suite's mean case times its number of cases. The controller's own start counts once."""
    seconds = sample.seconds
    for suite, cases in whole.items():
        own = [check for check in sample.checks if check["suite"] == suite]
        seconds += sum(check["seconds"] for check in own) * (len(cases) / len({check["case"] for check in own}) - 1)
    return seconds


def describe_work(fast: Timed) -> None:
    lanes = len({check.get("lane") for check in fast.checks})
    work = sum(fast.stages()[stage] for stage in WORK)
    print(
        f"loading, building and computing: {work / lanes / fast.seconds:.0%} of the wall time, a mean of {lanes} lanes"
    )


def main(arguments: argparse.Namespace, scratch: Path) -> None:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # many images set it, and the warm-up would then keep nothing
    subprocess.run([sys.executable, "-c", WARM_UP], check=True, capture_output=True)
    wide = not arguments.small
    families = FAMILIES + MORE_FAMILIES if wide else FAMILIES
    for family in families:  # as folders, like models that have been downloaded
        make_miniature(miniature_config(family), scratch / "models" / family)
    locate(read_catalogue(HERE.parent / "suites")[PRETRAINED])
    whole = matrices(families, wide)
    suites = write_suites(scratch / "suites", scratch / "models", whole)
    seconds = {}
    fast = run(scratch, "enginegate", suites, "")
    describe_work(fast)
    again = run(scratch, "reuse", suites, "", "--reuse", store="enginegate")
    workers = len(list((scratch / "reports/reuse/logs").iterdir()))
    print(f"with --reuse: {sum('reused' in check for check in again.checks)} checks replayed, {workers} workers")
    unpassed = [*fast.unpassed(), *again.unpassed()]
    if "pr" in arguments.only:
        pairs = {name: [own[n] for n in cover_pairs([[*c.values()] for c in own])] for name, own in whole.items()}
        unpassed += run(scratch, "pr", write_suites(scratch / "pr", scratch / "models", pairs), "").unpassed()
    for name in [step for step in reversed(STEPS) if step in arguments.only]:
        _, without, jobs = STEPS[name]
        if name == "baseline" and arguments.sample:
            sample = write_suites(scratch / "sample", scratch / "models", sampled(whole, arguments.sample))
            timed = run(scratch, name, sample, without, jobs)
            seconds[name] = scaled_up(timed, whole)
        else:
            timed = run(scratch, name, suites, without, jobs)
            seconds[name] = timed.seconds
        if not timed.outcomes().items() <= fast.outcomes().items():
            sys.exit(f"{name} gave other outcomes than enginegate")
    seconds["enginegate"] = fast.seconds
    print(f"\n{fast.cases()} configurations on {fast.checks[0]['device']}")
    slowest = max(seconds.values())
    for name in (step for step in STEPS if step in seconds):
        print(f"{STEPS[name][0]:45} {seconds[name]:7.1f} s {slowest / seconds[name]:5.1f}x")
    if unpassed:
        sys.exit(f"{len(unpassed)} checks did not pass, such as {unpassed[0]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sample", type=int, help="time about this many cases of the baseline, and scale up")
    others = ["baseline", "warm", "shared", "pr"]
    parser.add_argument("--only", nargs="*", choices=others, default=others, help="the steps beside enginegate's own")
    parser.add_argument("--small", action="store_true", help="52 configurations in place of 136")
    parser.add_argument("--keep", type=Path, help="a new folder for the suites, stores and reports")
    given = parser.parse_args()
    with contextlib.nullcontext(given.keep) if given.keep else tempfile.TemporaryDirectory() as folder:
        main(given, Path(folder).resolve())
