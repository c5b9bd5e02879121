"""One session for each folder in suites/, each in its own environment; then the report and our own checks."""

import contextlib
import os
import re
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"

GROUPS = nox.project.load_toml("pyproject.toml")["dependency-groups"]
PINS = Path("ci/constraints.txt")
SUITES = {path.parent.name: path.read_bytes() for path in sorted(Path("suites").glob("*/suite.yaml"))}
NATIVE = {name for name, text in SUITES.items() if re.search(rb"(?mi)^kind: *native", text)}
"""These need --source, so they run only when they are named."""
RAN: set[str] = set()
LINES = ("1.2", "1.3")
TRTLLM = os.environ.get("ENGINEGATE_TRTLLM", "")
"""A release of TensorRT-LLM, or a wheel of it, for the suites to install."""
if TRTLLM:
    nox.options.envdir = ".nox/trtllm"
SUITE_REPORTS = Path("reports/suites")
# uv writes no bytecode, and torch takes nearly three times as long to import without it.
RUN_ENVIRONMENT = {"PYTHONDONTWRITEBYTECODE": ""}


def follow_make(pid: str) -> None:
    """A killed make takes nox with it, and enginegate in turn follows nox."""
    with contextlib.suppress(OSError):
        while ") Z " not in Path(f"/proc/{pid}/stat").read_text():
            time.sleep(0.25)
    os.kill(os.getpid(), signal.SIGTERM)


if MAKE := os.environ.pop("ENGINEGATE_MAKE", ""):
    threading.Thread(target=follow_make, args=(MAKE,), daemon=True).start()


def install(session: nox.Session, *groups: str, pins: Path = PINS) -> None:
    """Install enginegate and some pinned groups. Under --no-venv the environment is taken as it is."""
    if session.venv_backend == "none":
        return
    # uv ignores pip's settings, so a local wheel folder has to be passed on.
    links = [f"--find-links={link}" for link in os.environ.get("PIP_FIND_LINKS", "").split()]
    # With --exact, a reused environment loses the packages that its group has dropped.
    session.install("--exact", f"--constraint={pins}", *links, "--editable=.", *(f"--group={name}" for name in groups))


def install_trtllm(session: nox.Session) -> None:
    """TensorRT-LLM pins torch, transformers and ModelOpt itself, and links to the system's MPI."""
    is_wheel = TRTLLM.endswith(".whl")
    if not (Path(TRTLLM).is_file() if is_wheel else re.fullmatch(r"\d[\w.+]*", TRTLLM)):
        session.error(f"ENGINEGATE_TRTLLM={TRTLLM} is neither a version, such as 1.2.1, nor a wheel that exists.")
    if session.venv_backend != "none":
        # The default build of torch is for another CUDA than 1.2's.
        cuda = os.environ.get("UV_TORCH_BACKEND") or ("cu130" if re.search(r"(^|llm-)1\.2\.", TRTLLM) else "auto")
        package = TRTLLM if is_wheel else f"tensorrt-llm=={TRTLLM}"
        session.install("--exact", f"--torch-backend={cuda}", "--editable=.", "--group=beside-trtllm", package)


def trtllm_python() -> str | None:
    """TensorRT-LLM has no wheels for 3.11."""
    tag = re.search(r"-(?:cp3(\d+)|py3)-[^/]*\.whl$", TRTLLM)
    return None if not TRTLLM or (tag and not tag[1]) else f"3.{tag[1] if tag else 12}"


def enginegate(session: nox.Session, *arguments: str) -> None:
    environment = RUN_ENVIRONMENT | {"ENGINEGATE_PARENT": str(os.getpid())}
    python = "python"
    if session.venv_backend == "none":
        python = sys.executable if shutil.which(python) is None else python
        environment["PYTHONPATH"] = os.pathsep.join(
            filter(None, (str(Path("ci").resolve()), os.environ.get("PYTHONPATH")))
        )
    # On Ctrl-C, give enginegate time to end its workers and write its report.
    session.run(python, "-m", "enginegate", *arguments, env=environment, interrupt_timeout=20, terminate_timeout=10)


def remove_reports(*folders: Path) -> None:
    """An earlier green must not stand in for a run that breaks."""
    for folder in folders:
        for name in ("junit.xml", "summary.json", "summary.md", "index.html"):
            (folder / name).unlink(missing_ok=True)


def define_suite(name: str) -> None:
    def run(session: nox.Session) -> None:
        RAN.add(name)
        out = SUITE_REPORTS / name
        if not any(argument.startswith("--out") for argument in session.posargs):
            # If the install breaks, the folder stays empty and the merged report calls that an error.
            out.mkdir(parents=True, exist_ok=True)
            remove_reports(out, SUITE_REPORTS.parent)
        if TRTLLM:
            install_trtllm(session)
        else:
            chosen = re.search(r"--backend[= ](tensorrt)\b", " ".join(session.posargs))
            install(session, name if name in GROUPS else "default-suite", *(chosen.groups() if chosen else ()))
        enginegate(session, "run", name, "--out", str(out), *session.posargs)

    run.__doc__ = f"Build, run and judge the {name} suite."
    native = name in NATIVE
    nox.session(name=name, python=trtllm_python(), default=not native, tags=[] if native else ["suites"])(run)


for suite in SUITES:
    define_suite(suite)


@nox.session
def report(session: nox.Session) -> None:
    """Merge the suites' latest reports into reports/."""
    remove_reports(SUITE_REPORTS.parent)
    # A plain `nox` has not run a native suite, so an earlier report of one is no part of its verdict.
    names = [name for name in SUITES if name not in NATIVE or not RAN or name in RAN]
    folders = [str(SUITE_REPORTS / name) for name in names if (SUITE_REPORTS / name).is_dir()]
    if not folders:
        session.error("no suite has run yet. Start with `make smoke`.")
    install(session)
    enginegate(session, "report", *folders, "--out", str(SUITE_REPORTS.parent))


@nox.session(default=False)
def drill(session: nox.Session) -> None:
    """Plant defects and see which the gates catch."""
    install(session, "drill")
    enginegate(session, "drill", "--out", "reports/drill", *session.posargs)


@nox.session(default=False)
def tests(session: nox.Session) -> None:
    """Test enginegate itself."""
    install(session, "tests")
    session.run("python", "-m", "pytest", "-m", "not integration", *session.posargs, env=RUN_ENVIRONMENT)


@nox.session(default=False)
def integration(session: nox.Session) -> None:
    """Run the tests that are slow or need other programs."""
    install(session, "tests")
    # The stand-in's longer tests have a session of their own.
    chosen = ("-m", "integration", "--ignore=tests/lines", "--ignore=tests/trtllm/test_suites.py")
    session.run("python", "-m", "pytest", *chosen, *session.posargs, env=RUN_ENVIRONMENT)


@nox.session(default=False)
@nox.parametrize("line", LINES, ids=LINES)
def lines(session: nox.Session, line: str) -> None:
    """Test the workers and the trtllm backend with the libraries that a line of TensorRT-LLM pins."""
    install(session, "any-line", pins=Path(f"ci/constraints-{line}.txt"))
    chosen = ("tests/lines", "tests/trtllm/test_suites.py")
    session.run("python", "-m", "pytest", *chosen, *session.posargs, env=RUN_ENVIRONMENT | {"STANDIN_LINES": line})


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
    options = ("--universal", "--python-version=3.10", "--no-annotate", "--quiet", "--custom-compile-command=make pins")
    files = {PINS: [group for group in GROUPS if not group.startswith("line-")]}
    files |= {Path(f"ci/constraints-{line}.txt"): [f"line-{line.replace('.', '-')}"] for line in LINES}
    for file, groups in files.items():
        chosen = [f"--group={group}" for group in groups]
        session.run(
            "uv", "pip", "compile", "pyproject.toml", *chosen, *options, f"--output-file={file}", *session.posargs
        )
