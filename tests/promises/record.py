"""Records what a release promises: `python tests/promises/record.py CHECKOUT COMMIT`.

CHECKOUT holds the release. It runs the project beside this file, and what it writes is kept in a folder named COMMIT.
The files of a release are never edited afterwards.
"""

import json
import os
import pkgutil
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import interface

HERE = Path(__file__).resolve().parent
PLANS = (
    "--backend torch --machine cpu --tier pr",
    "--backend trtllm --line 1.2 --machine 8xH100 --tier pr",
    "--backend trtllm --line 1.3 --machine 8xH100 --tier smoke",
    "--backend tensorrt --machine 1xH100 --tier smoke",
    "--backend openai --machine 8xH100 --tier pr",
)


def enginegate(*arguments):
    return subprocess.run([sys.executable, "-m", "enginegate", *arguments], capture_output=True, text=True).stdout


def record_interface(checkout):
    from enginegate.cli.arguments import build_parser

    listing = [sys.executable, "-m", "nox", "--list", "--json"]
    sessions = json.loads(subprocess.check_output(listing, cwd=checkout))
    plans = {flags: enginegate("plan", "--json", f"--suites={checkout}/suites", *flags.split()) for flags in PLANS}
    return {
        "names": {name: interface.describe(pkgutil.resolve_name(name)) for name in interface.public_names()},
        "commands": interface.commands(build_parser()),
        "sessions": [session["session"] for session in sessions],
        "case ids": {flags: [row["id"] for row in json.loads(rows)] for flags, rows in plans.items()},
    }


def record_files(kept):
    """Runs the project in the current folder."""
    enginegate("run", "demo", "--backend=echo", "--reuse", "--out=report")
    enginegate("run", "perf", "--backend=echo", "--out=timed")
    enginegate("baseline", "accept", "timed")
    enginegate("ci", "durations", "report")
    enginegate("init", "repository", "--model=model", "--from=git+https://git.example/enginegate.git")
    skipped = shutil.ignore_patterns("logs", "index.html", "*.schema.json", "digests", "locks", "constraints.txt")
    for name in ("report", "store", "repository"):
        shutil.copytree(name, kept / name, ignore=skipped)
    for name in ("baselines.json", "durations.json"):
        shutil.copy(Path("suites", name), kept)


def main(checkout, commit):
    kept = HERE / commit
    code = f"{checkout}/ci"
    sys.path.insert(0, code)
    skipped = shutil.ignore_patterns("*.schema.json", "__pycache__")
    shutil.copytree(checkout / "suites", kept / "suites", ignore=skipped)
    with tempfile.TemporaryDirectory() as scratch:
        project = shutil.copytree(HERE / "project", Path(scratch, "project"))
        os.chdir(project)
        os.environ.update(PYTHONPATH=f"{code}:{project}/site", ENGINEGATE_CACHE=f"{project}/store")
        (kept / "interface.json").write_text(json.dumps(record_interface(checkout), indent=1) + "\n")
        record_files(kept)
    private = {str(project): "/project", str(checkout): "/enginegate", sys.prefix: "/venv"}
    private[f'"{platform.node()}"'] = '"host"'
    for file in filter(Path.is_file, kept.rglob("*")):
        for text, stand_in in private.items():
            file.write_text(file.read_text().replace(text, stand_in))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2])
