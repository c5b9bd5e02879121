"""One session for each folder in suites/, each in its own environment; then the report and our own checks."""

import sys
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).with_name("ci")))

from enginegate.sessions import RUN_ENVIRONMENT, Pipeline

nox.needs_version = ">=2025.2.9"

LINES = ("1.2", "1.3")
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
    session.run("python", "-m", "pytest", "-m", "not integration", *session.posargs, env=RUN_ENVIRONMENT)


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
    """Test the workers and the trtllm backend with the libraries that a line of TensorRT-LLM pins."""
    install(session, "any-line", pins=Path(f"ci/constraints-{line}.txt"))
    chosen = ("-m", "not slow", "tests/lines", "tests/trtllm/test_suites.py")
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
    pipeline.pin(session, [group for group in pipeline.groups if not group.startswith("line-")])
    for line in LINES:
        pipeline.pin(session, [f"line-{line.replace('.', '-')}"], pins=Path(f"ci/constraints-{line}.txt"))
