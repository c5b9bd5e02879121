"""Runs a small suite through make and nox many times, and kills something at a random moment of each run.

python benchmarks/soak.py [--runs 100] [--seed 0] [--engine] [--jobs 1]
"""

import argparse
import contextlib
import fcntl
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from pathlib import Path

import psutil

from enginegate.report.junit import read_junit

HERE = Path(__file__).resolve().parent
CLEAN_SECONDS = 10
HANG_SECONDS = 300
# What each process's command line holds. The first match counts.
ROLES = {
    "a rank or mpirun": "enginegate.launch.rank",
    "controller": "enginegate run",
    "make": "make soak",
    "nox": "-m nox",
}


def processes(run: str) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("SOAK_RUN") == run:
                found.append(process)
    return found


def kill_something(run: str, group: int, chance: random.Random) -> str | None:
    victims = {"group": [-group]}
    for process in processes(run):
        with contextlib.suppress(psutil.Error):
            if role := next((role for role, words in ROLES.items() if words in " ".join(process.cmdline())), None):
                victims.setdefault(role, []).append(process.pid)
    if "controller" not in victims:
        return None
    role = chance.choice(sorted(victims))
    number = chance.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGINT if role == "group" else signal.SIGSEGV])
    with contextlib.suppress(ProcessLookupError):
        os.kill(chance.choice(victims[role]), number)
        return f"{number.name} to {role}"
    return None


def leftovers(run: str, folder: Path, segments_before: set[Path]) -> list[object]:
    """A port needs a process, so processes stand for both."""
    left: list[object] = [*processes(run), *Path("/dev/shm").glob(f"{run}-*"), *(folder / "tmp").glob("enginegate-*")]
    left += set(Path("/dev/shm").glob("enginegate-*")) - segments_before - others_folders()
    for lock in [*folder.glob("store/*/soak/*.lock"), *folder.glob("reports/suites/soak/journal.jsonl")]:
        with contextlib.suppress(FileNotFoundError), lock.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                left.append(lock)
    return left


def others_folders() -> set[Path]:
    """Those of other runs on this host, whose scratch folder of the same name is not in our TMPDIR."""
    return {Path("/dev/shm") / folder.name for folder in Path(tempfile.gettempdir()).glob("enginegate-*")}


def one_run(
    folder: Path, chance: random.Random, delay: float | None, engine: bool, jobs: int
) -> tuple[str | None, list[str], float]:
    """What was killed, what went wrong, and the seconds from the start of the journal to the end of make."""
    run = f"soak{uuid.uuid4().hex[:8]}"
    out = folder / "reports/suites/soak"
    for stale in ("reports", "store/v1/soak"):
        shutil.rmtree(folder / stale, ignore_errors=True)
    (folder / "finished").write_text("")
    variables = {"SOAK_RUN": run, "SOAK_ENGINE": "1" if engine else "", "TMPDIR": str(folder / "tmp")}
    variables["ENGINEGATE_CACHE"] = str(folder / "store")
    variables["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    variables["PYTHONPATH"] = os.pathsep.join([str(folder / "suites"), str(HERE.parent / "ci")])
    before = set(Path("/dev/shm").glob("enginegate-*"))
    problems = []
    killed = None
    make = subprocess.Popen(
        ["make", "soak", f"NOX={sys.executable} -m nox --no-venv", f"ARGS=--jobs={jobs}"],
        cwd=folder,
        env=os.environ | variables,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not (out / "summary.json").exists() and make.poll() is None:
        time.sleep(0.01)
    began = time.monotonic()
    if delay is not None:
        time.sleep(delay)
        killed = kill_something(run, make.pid, chance)
    try:
        make.wait(HANG_SECONDS)
    except subprocess.TimeoutExpired:
        problems.append("hang")
    ended = time.monotonic()
    while (left := leftovers(run, folder, before)) and time.monotonic() < ended + CLEAN_SECONDS:
        time.sleep(0.1)
    if left:
        problems.append("leftover")
        print(f"left: {left}")
        for process in processes(run):
            process.kill()
    return killed, problems + judge_report(folder, out, make.wait(), 3 + engine, jobs), ended - began


def judge_report(folder: Path, out: Path, status: int, planned: int, jobs: int) -> list[str]:
    """The checks' own signatures say what really passed."""
    try:
        results = read_junit(out / "junit.xml")
        summary = json.loads((out / "summary.json").read_text())
    except (OSError, ValueError):
        return ["invalid report"]
    signed = (folder / "finished").read_text().splitlines()
    passed = {result.name for result in results if result.outcome == "passed"}
    green = status == 0 or summary["verdict"] == "passed" or len(passed) == len(results)
    false_green = not passed <= set(signed) or (green and len(signed) < planned)
    # The last to sign may have been killed before its result was written. With lanes, that holds for each.
    kept = set(signed[:-1]) <= passed if jobs == 1 else len(set(signed) - passed) <= jobs
    whole = len(results) == summary["counts"]["tests"] and kept
    faults = []
    if false_green:
        faults.append("false green")
    if not whole:
        faults.append("invalid report")
    return faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--engine", action="store_true", help="also load and judge a miniature at TP 2 in each run")
    parser.add_argument("--jobs", type=int, default=1, help="above 1, a killed controller may also be a lane")
    arguments = parser.parse_args()
    chance = random.Random(arguments.seed)
    kills = Counter[str]()
    faults = Counter[str]()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "tmp").mkdir()
        shutil.copytree(HERE / "soak_suites", folder / "suites")
        for name in ("Makefile", "noxfile.py", "pyproject.toml"):
            shutil.copy(HERE.parent / name, folder)
        _, problems, length = one_run(folder, chance, None, arguments.engine, arguments.jobs)
        if problems or json.loads((folder / "reports/suites/soak/summary.json").read_text())["verdict"] != "passed":
            sys.exit(f"the suite does not pass when it is left alone: {problems}")
        while kills.total() < arguments.runs:
            delay = chance.uniform(0, length)
            killed, problems, seconds = one_run(folder, chance, delay, arguments.engine, arguments.jobs)
            faults.update(problems)
            kills.update([killed] if killed else [])  # a run that had already ended does not count
            length = length if killed else min(length, seconds)
            print(
                f"{kills.total():4} {killed or 'too late'} after {delay:.1f} s: {', '.join(problems) or 'sound'}",
                flush=True,
            )
    print(dict(sorted(kills.items())))
    print(", ".join(f"{faults[name]} {name}s" for name in ("hang", "leftover", "false green", "invalid report")))
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
