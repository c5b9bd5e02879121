"""Each folder in suites/ is a session, as are `report` and `docker-smoke`. The rest are below."""

import nox
from enginegate.sessions import Pipeline

pipeline = Pipeline()


@nox.session(default=False)
def lint(session):
    """Check the style of the suites' tests."""
    pipeline.install(session, "lint")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")


@nox.session(default=False)
def tests(session):
    """Check the suite files, with no model."""
    pipeline.install(session)
    session.run("python", "-m", "pytest", "tests", *session.posargs)


@nox.session(default=False)
def pins(session):
    """Rewrite ci/constraints.txt. Add `-- --upgrade` to move to newer releases."""
    pipeline.pin(session, pipeline.groups, "requirements.txt", "--no-emit-package=enginegate")
