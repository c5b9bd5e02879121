"""Merges 25,000, 50,000 and 100,000 cases, 200 to a file, and times the page for 5,000 in Chromium.

Exits 1 if the largest merge takes 20 s or 1 GB, or if time does not grow linearly.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

from enginegate.gates.verdict import Finding
from enginegate.plan.machine import Machine
from enginegate.report.junit_writer import junit_text
from enginegate.report.results import Result
from enginegate.report.runs import start_run

CASES_IN_FILE = 200
SECONDS = 20
GIGABYTES = 1.0
GROWTH = 1.5
GATES = ("fidelity", "sampling", "stopping")


def plot(rng: random.Random) -> dict[str, object]:
    def noise() -> float:
        return round(rng.uniform(0.001, 0.002), 5)

    bands = [
        {
            "from": low,
            "to": high - 1,
            "error": noise(),
            "limit": 0.004,
            "points": ";".join(f"{at} {noise()} {noise()}" for at in range(low, high, (high - low) // 8)),
        }
        for low, high in ((0, 32), (32, 64), (64, 128))
    ]
    return {"version": 1, "prefill": bands, "decode": bands, "tokens": []}


def check(number: int, rng: random.Random, foreign: bool) -> Result:
    """As large as a real one, with 3% red and 4% skipped."""
    (outcome,) = rng.choices(("passed", "failed", "errored", "skipped"), (93, 2, 1, 4))
    suite = f"suite{number // 1000 % 5}"
    model = f"model-{number // 5 % 10}"
    configuration = f"fp16-v{number // 50}"
    case = f"{suite}-{model}-{configuration}"
    message = {"passed": "", "skipped": "needs 2 GPUs"}.get(outcome, f"cause {'abcdef'[number % 6]}\n" + "log\n" * 300)
    figures = {name: rng.random() for name in ("error", "control", "sensitivity", "worst_ratio", "worst_limit")}
    summary = f"error {rng.random():.2g} nats, 1.02 times the control's, over 1100 tokens; 0.004 would have failed"
    findings = [Finding(gate, "passed", summary, figures if gate == "fidelity" else {}) for gate in GATES]
    facts = {
        "case": case,
        "model": model,
        "configuration": configuration,
        "backend": "torch",
        "device": "NVIDIA H100",
        "started": 1.8e9 + 3 * (number % CASES_IN_FILE),
        "repeat": f"enginegate run {suite} --tier nightly --backend torch -k '[{case}]'",
        "logs": [f"logs/001-{worker}.{part}.log" for worker in ("engine", "reference") for part in ("rank0", "mpirun")],
        "findings": [asdict(finding) for finding in findings],
        "divergence": plot(rng),
    }
    return Result(
        suite=suite,
        classname=f"{suite}.test_{suite}",
        name=f"test_{number % 5}[{case}]",
        outcome=outcome,
        seconds=rng.uniform(0, 3),
        message=message,
        output="\n".join(map(str, findings)),
        facts={} if foreign else facts,
    )


def write_inputs(folder: Path, cases: int, foreign: bool) -> None:
    rng = random.Random(0)
    files = cases // CASES_IN_FILE
    first = start_run(["enginegate", "run"], Machine())
    for index in range(files):
        run = first.model_copy(update={"id": f"run{index}", "shard": (index + 1, files)}).finished()
        results = [check(index * CASES_IN_FILE + n, rng, foreign) for n in range(CASES_IN_FILE)]
        text, _ = junit_text(results, []) if foreign else junit_text(run.claim(results), [run])
        (folder / str(index)).mkdir(parents=True)
        (folder / str(index) / "junit.xml").write_text(text, encoding="utf-8")


def merge(folder: Path, cases: int, foreign: bool) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak gigabytes of the whole command."""
    write_inputs(folder / "in", cases, foreign)
    command = [sys.executable, "-m", "enginegate", "report", str(folder / "in"), "--out", str(folder / "out")]
    started = time.monotonic()
    _, _, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    wall = time.monotonic() - started
    cpu = usage.ru_utime + usage.ru_stime
    peak = usage.ru_maxrss * 1024 / 1e9
    with (folder / "out/summary.json").open() as summary:
        head = summary.read(1000)
    assert json.loads(head[head.index('"counts":') + 9 : head.index("}") + 1])["tests"] == cases
    read = sum(file.stat().st_size for file in folder.glob("in/*/*"))
    sizes = ", ".join(f"{file.name} {file.stat().st_size / 1e6:.1f} MB" for file in sorted(folder.glob("out/*.*")))
    print(
        f"{cases:7,} cases, {read / 1e6:.0f} MB: {wall:.1f} s, {cpu:.1f} s of CPU, {peak:.2f} GB; {sizes}", flush=True
    )
    return wall, cpu, peak


def time_page(file: Path) -> None:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        steps = {
            "load": lambda: page.goto(file.as_uri()),
            "search": lambda: page.fill("#filters input", "model-3"),
            "clear the search": lambda: page.fill("#filters input", ""),
            "open a cell": lambda: page.locator(".cell.failed").first.click(),
        }
        for name, step in steps.items():
            started = time.monotonic()
            step()
            page.evaluate("new Promise((painted) => requestAnimationFrame(() => setTimeout(painted)))")
            print(f"page, {name}: {time.monotonic() - started:.2f} s")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=100_000, help="the largest merge")
    parser.add_argument("--foreign", action="store_true", help="cases with no facts, as other producers write them")
    arguments = parser.parse_args()
    figures = []
    for cases in (arguments.cases // 4, arguments.cases // 2, arguments.cases):
        with tempfile.TemporaryDirectory() as folder:
            figures.append(merge(Path(folder), cases, arguments.foreign))
    if shutil.which("chromium") and not arguments.foreign:
        with tempfile.TemporaryDirectory() as folder:
            merge(Path(folder), 5000, foreign=False)
            time_page(Path(folder) / "out/index.html")
    (_, quarter, _), _, (wall, whole, peak) = figures
    print(f"four times the cases took {whole / quarter:.1f} times the CPU")
    return int(wall >= SECONDS or peak >= GIGABYTES or whole > GROWTH * 4 * quarter)


if __name__ == "__main__":
    sys.exit(main())
