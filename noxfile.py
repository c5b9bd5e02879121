"""One session for each folder in suites/, each in its own environment; then report, drill, tests, lint and pins."""

import os
import shutil
import sys
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"

GROUPS = nox.project.load_toml("pyproject.toml")["dependency-groups"]
PINS = Path("ci/constraints.txt")
SUITES = sorted(path.parent.name for path in Path("suites").glob("*/suite.yaml"))
SUITE_REPORTS = Path("reports/suites")
# uv writes no bytecode, and torch takes nearly three times as long to import without it.
RUN_ENVIRONMENT = {"PYTHONDONTWRITEBYTECODE": ""}


def install(session: nox.Session, group: str | None = None) -> None:
    """Install enginegate and one pinned group. Under --no-venv the environment is taken as it is."""
    if session.venv_backend == "none":
        return
    # uv ignores pip's settings, so a local wheel folder has to be passed on.
    links = [f"--find-links={link}" for link in os.environ.get("PIP_FIND_LINKS", "").split()]
    # With --exact, a reused environment loses the packages that its group has dropped.
    groups = [f"--group={group}"] if group else []
    session.install("--exact", f"--constraint={PINS}", *links, "--editable=.", *groups)


def enginegate(session: nox.Session, *arguments: str) -> None:
    environment = dict(RUN_ENVIRONMENT)
    python = "python"
    if session.venv_backend == "none":
        python = sys.executable if shutil.which(python) is None else python
        environment["PYTHONPATH"] = os.pathsep.join(
            filter(None, (str(Path("ci").resolve()), os.environ.get("PYTHONPATH")))
        )
    # On Ctrl-C, give enginegate time to end its workers and write its report.
    session.run(python, "-m", "enginegate", *arguments, env=environment, interrupt_timeout=20, terminate_timeout=10)


def define_suite(name: str) -> None:
    def run(session: nox.Session) -> None:
        out = SUITE_REPORTS / name
        if not any(argument.startswith("--out") for argument in session.posargs):
            # If the install breaks, the folder stays empty and the merged report calls that an error.
            out.mkdir(parents=True, exist_ok=True)
            (out / "junit.xml").unlink(missing_ok=True)
        install(session, name if name in GROUPS else "default-suite")
        enginegate(session, "run", name, "--out", str(out), *session.posargs)

    run.__doc__ = f"Build, run and judge the {name} suite."
    nox.session(name=name, tags=["suites"])(run)


for suite in SUITES:
    define_suite(suite)


@nox.session
def report(session: nox.Session) -> None:
    """Merge the suites' latest reports into reports/."""
    for stale in ("junit.xml", "summary.json", "summary.md"):
        (SUITE_REPORTS.parent / stale).unlink(missing_ok=True)
    folders = [str(SUITE_REPORTS / name) for name in SUITES if (SUITE_REPORTS / name).is_dir()]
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
def lint(session: nox.Session) -> None:
    """Check style, types and the direction of imports."""
    install(session, "lint")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy", env=RUN_ENVIRONMENT)
    session.run("lint-imports")


@nox.session(default=False)
def pins(session: nox.Session) -> None:
    """Rewrite ci/constraints.txt. Add `-- --upgrade` to move to newer releases."""
    options = (
        "--universal",
        "--python-version=3.10",
        "--no-annotate",
        "--quiet",
        "--custom-compile-command=make pins",
    )
    groups = [f"--group={group}" for group in GROUPS]
    session.run("uv", "pip", "compile", "pyproject.toml", *groups, *options, f"--output-file={PINS}", *session.posargs)
