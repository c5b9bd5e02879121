"""One session for each folder in suites/, each in its own environment; then the report and our own checks."""

import os
import re
import sys
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).with_name("ci")))

from enginegate.sessions import PINS, RUN_ENVIRONMENT, TRTLLM_LIMITS, Pipeline, scratch_file

nox.needs_version = ">=2025.2.9"

LINES = ("1.2", "1.3")
# 1.4 needs no session while it gets the libraries of 1.3, which tests/lines checks.
PINNED_LINES = (*LINES, "1.4")
# torch, and the packages whose versions a build of torch dictates.
TORCH_PIN = re.compile(r"torch==|triton==|cuda-|nvidia-(cu|nccl|nv)")
pipeline = Pipeline("--editable=.", "docker/Dockerfile")
install = pipeline.install


@nox.session(default=False)
def drill(session: nox.Session) -> None:
    """Plant defects and see which the gates catch."""
    install(session, "drill")
    pipeline.enginegate(session, "drill", "--out", "reports/drill", *session.posargs)


@nox.session(default=False)
def tests(session: nox.Session) -> None:
    """Test enginegate itself."""
    install(session, "tests")
    # Two processes share the tests. Each keeps its own workers warm, so it takes a whole file at a time.
    chosen = ("-m", "not integration", "--numprocesses=2", "--dist=loadfile")
    session.run("python", "-m", "pytest", *chosen, *session.posargs, env=RUN_ENVIRONMENT)


@nox.session(default=False)
def integration(session: nox.Session) -> None:
    """Run the tests that are slow or need other programs."""
    install(session, "tests")
    # The stand-in's longer tests have a session of their own.
    chosen = ("-m", "integration and not slow", "--ignore=tests/lines", "--ignore=tests/trtllm/test_suites.py")
    session.run("python", "-m", "pytest", *chosen, *session.posargs, env=RUN_ENVIRONMENT)


@nox.session(default=False)
@nox.parametrize("line", LINES, ids=LINES)
def lines(session: nox.Session, line: str) -> None:
    """Test the workers and the trtllm backend with the libraries that resolve beside a line of TensorRT-LLM."""
    pins = Path(f"ci/constraints-{line}.txt")
    if os.environ.get("ENGINEGATE_LINE_TORCH"):
        install(session, "any-line", "line-torch", pins=pins)
    else:
        install(session, "any-line", pins=with_our_torch(session, pins))
    chosen = ("-m", "not slow", "tests/lines", "tests/trtllm/test_suites.py")
    session.run("python", "-m", "pytest", *chosen, *session.posargs, env=RUN_ENVIRONMENT | {"STANDIN_LINES": line})


def with_our_torch(session: nox.Session, line_pins: Path) -> Path:
    """A line's pins with the torch of every other session, which saves several GB of download for each line."""
    theirs = [pin for pin in line_pins.read_text().splitlines() if not TORCH_PIN.match(pin)]
    ours = [pin for pin in PINS.read_text().splitlines() if TORCH_PIN.match(pin)]
    return scratch_file(session, "constraints.txt", theirs + ours)


@nox.session(default=False)
def lint(session: nox.Session) -> None:
    """Check style, types and the direction of imports."""
    install(session, "lint")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy", env=RUN_ENVIRONMENT)
    session.run("lint-imports")


@nox.session(default=False)
def pins(session: nox.Session) -> None:
    """Rewrite ci/constraints*.txt. Add `-- --upgrade` to move to newer releases."""
    pipeline.pin(session, [group for group in pipeline.groups if "line" not in group.split("-")])
    limits = scratch_file(session, "limits.txt", TRTLLM_LIMITS)
    # To read tensorrt's requirements, uv would download its libraries from NVIDIA. None of ours depends on it.
    excluded = scratch_file(session, "excluded.txt", ["tensorrt"])
    for line in PINNED_LINES:
        group = f"line-{line.replace('.', '-')}"
        options = (f"--constraint={limits}", f"--excludes={excluded}")
        pipeline.pin(session, [group], *options, pins=Path(f"ci/constraints-{line}.txt"))
