"""The nox sessions of every pipeline: one for each folder in suites/, the merged report, and `docker-smoke`.

nox imports this before any of enginegate's dependencies is installed, so what it imports of ours must need nothing but
the standard library. The one exception is the reader of suite files, for which `_provide_yaml` fetches PyYAML.
"""

import contextlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import nox

from enginegate.errors import InputError
from enginegate.launch.process.signals import PARENT_VARIABLE, follow_parent

PINS = Path("ci/constraints.txt")
# uv writes no bytecode, and torch takes nearly three times as long to import without it.
RUN_ENVIRONMENT = {"PYTHONDONTWRITEBYTECODE": ""}
# Releases that TensorRT-LLM's requirements allow, but that cannot work beside it.
TRTLLM_LIMITS = (
    "peft<1",  # peft has announced that 1.0 needs transformers 5.6, which no line has
    "pyarrow<26",  # later ones do not declare that they need numpy 2, and fail to import beside 1.2's numpy 1
)
_SUITE_REPORTS = Path("reports/suites")
_SUITES = Path("suites")
_YAML_FOLDER = Path(".nox/.pyyaml")
_MAKE_VARIABLE = "ENGINEGATE_MAKE"
"""The Makefile sets this to make's pid."""
_INTERRUPT_SECONDS = 20
"""On Ctrl-C, the time that enginegate gets to end its workers and write its report."""
_TERMINATE_SECONDS = 10
"""After that, between nox's TERM and its KILL."""


class Pipeline:
    """Making one defines the sessions. `package` is the argument with which uv installs enginegate."""

    def __init__(self, package: str = "--requirement=requirements.txt", dockerfile: str = "Dockerfile") -> None:
        nox.options.default_venv_backend = "uv"
        nox.options.reuse_venv = "yes"
        self.groups: list[str] = list(nox.project.load_toml("pyproject.toml")["dependency-groups"])
        self._package = package
        self._dockerfile = dockerfile
        self._trtllm = os.environ.get("ENGINEGATE_TRTLLM", "")
        """A release of TensorRT-LLM, or a wheel of it, for the suites to install."""
        self._suites: dict[str, object] = {}
        """The session that each suite was given."""
        self._ran: set[str] = set()
        self._on_request: set[str] = set()
        """These run only when they are named."""
        if self._trtllm:
            nox.options.envdir = ".nox/trtllm"
        # A killed make takes nox with it, and enginegate in turn follows nox.
        follow_parent(_MAKE_VARIABLE)
        try:
            suites = _read_suites()
        except InputError as error:
            _remove_reports(_SUITE_REPORTS.parent)
            raise SystemExit(f"enginegate: {error}") from None
        for name, on_request in suites.items():
            self._define_suite(name, on_request)
        self._define_report()
        self._define_docker_smoke()

    def install(self, session: nox.Session, *groups: str, pins: Path = PINS) -> None:
        """Install enginegate and some pinned groups. Under --no-venv the environment is taken as it is."""
        if session.venv_backend == "none":
            return
        # With --exact, a reused environment loses the packages that its group has dropped.
        chosen = [f"--group={name}" for name in groups]
        session.install("--exact", f"--constraint={pins}", *_wheel_folders(), self._package, *chosen)

    def enginegate(self, session: nox.Session, *arguments: str) -> None:
        """Run the `enginegate` command in the session's environment."""
        _run_module(session, "enginegate", *arguments)

    def pin(self, session: nox.Session, groups: Sequence[str], *more: str, pins: Path = PINS) -> None:
        """Rewrite a file of constraints from some groups. `more` goes to `uv pip compile`."""
        options = ["--universal", "--python-version=3.10", "--no-annotate", "--quiet", f"--output-file={pins}"]
        chosen = [f"--group={name}" for name in groups]
        command = ["uv", "pip", "compile", "pyproject.toml", "--custom-compile-command=make pins"]
        session.run(*command, *chosen, *options, *more, *session.posargs)

    def _define_suite(self, name: str, on_request: bool) -> None:
        def run(session: nox.Session) -> None:
            self._require_own_sessions(session)
            self._ran.add(name)
            out = _SUITE_REPORTS / name
            if not any(argument.startswith("--out") for argument in session.posargs):
                # If the install breaks, the folder stays empty and the merged report calls that an error.
                out.mkdir(parents=True, exist_ok=True)
                _remove_reports(out, _SUITE_REPORTS.parent)
            if self._trtllm:
                self._install_trtllm(session)
            else:
                self.install(session, *self._groups_for(name, session.posargs))
            if session.posargs[:1] == ["--judge"]:  # a recording of the suite needs the suite's packages
                self.enginegate(session, "judge", "--out", str(out), *session.posargs[1:])
            else:
                self.enginegate(session, "run", name, "--out", str(out), *session.posargs)

        if on_request:
            self._on_request.add(name)
        run.__doc__ = f"Build, run and judge the {name} suite."
        tags = [] if on_request else ["suites"]
        nox.session(name=name, python=self._trtllm_python(), default=not on_request, tags=tags)(run)
        self._suites[name] = nox.registry.get().get(name)

    def _require_own_sessions(self, session: nox.Session) -> None:
        """A session that the noxfile defines later replaces the suite of its name, which would then never run."""
        from enginegate.plan.listing import name_is_taken

        defined = nox.registry.get()
        for name, own in self._suites.items():
            if defined.get(name) is not own:
                _remove_reports(_SUITE_REPORTS.parent)
                session.error(str(name_is_taken(_SUITES / name)))

    def _groups_for(self, suite: str, arguments: Sequence[str]) -> list[str]:
        """The suite's dependency group, and the one named like the chosen backend if there is one."""
        groups = [suite if suite in self.groups else "default-suite"]
        backends = re.findall(r"--backend[= ](\S+)", " ".join(arguments))
        # If the option is repeated, enginegate takes the last.
        if backends and backends[-1] in self.groups:
            groups.append(backends[-1])
        return groups

    def _define_report(self) -> None:
        @nox.session
        def report(session: nox.Session) -> None:
            """Merge the suites' latest reports into reports/."""
            self._require_own_sessions(session)
            _remove_reports(_SUITE_REPORTS.parent)
            # A plain `nox` has not run the suites that must be named, so their earlier reports are no part of it.
            stale = (self._on_request - self._ran) if self._ran else set()
            names = [name for name in self._suites if name not in stale]
            folders = [str(_SUITE_REPORTS / name) for name in names if (_SUITE_REPORTS / name).is_dir()]
            if not folders:
                session.error("no suite has run yet. Start with `make smoke`.")
            self.install(session)
            self.enginegate(session, "report", *folders, "--out", str(_SUITE_REPORTS.parent))

    def _define_docker_smoke(self) -> None:
        @nox.session(name="docker-smoke", default=False)
        def docker_smoke(session: nox.Session) -> None:
            """Build the image with docker or podman, and run the smoke tier in it."""
            _remove_reports(_SUITE_REPORTS.parent)
            groups = ["docker-smoke"] if "docker-smoke" in self.groups else []
            self.install(session, *groups)
            _run_module(session, "enginegate.tools.container", self._dockerfile, *session.posargs)

    def _install_trtllm(self, session: nox.Session) -> None:
        """Install enginegate beside TensorRT-LLM, without our pins.

        TensorRT-LLM decides the versions of torch, transformers and ModelOpt, and links to the system's MPI.
        """
        wanted = self._trtllm
        is_wheel = wanted.endswith(".whl")
        is_valid = Path(wanted).is_file() if is_wheel else bool(re.fullmatch(r"\d[\w.+]*", wanted))
        if not is_valid:
            session.error(f"ENGINEGATE_TRTLLM={wanted} is neither a version, such as 1.2.1, nor a wheel that exists.")
        if session.venv_backend == "none":
            return
        # The default build of torch is for another CUDA than 1.2's.
        default_cuda = "cu130" if re.search(r"(^|llm-)1\.2\.", wanted) else "auto"
        cuda = os.environ.get("UV_TORCH_BACKEND") or default_cuda
        trtllm = wanted if is_wheel else f"tensorrt-llm=={wanted}"
        limits = scratch_file(session, "limits.txt", TRTLLM_LIMITS)
        options = ["--exact", f"--torch-backend={cuda}", f"--constraint={limits}"]
        session.install(*options, self._package, "--group=beside-trtllm", trtllm)

    def _trtllm_python(self) -> str | None:
        """The version of Python that the chosen TensorRT-LLM needs. None if any will do."""
        if not self._trtllm:
            return None
        wheel_tag = re.search(r"-(?:cp3(\d+)|py3)-[^/]*\.whl$", self._trtllm)
        if not wheel_tag:
            return "3.12"  # TensorRT-LLM has no wheels for 3.11
        minor_version = wheel_tag[1]
        return f"3.{minor_version}" if minor_version else None


def scratch_file(session: nox.Session, name: str, rows: Sequence[str]) -> Path:
    """Write some requirements for an option of uv that takes them only from a file."""
    path = session.cache_dir / f"{session.name}-{name}"
    path.write_text("\n".join(rows))
    return path


def _read_suites() -> dict[str, bool]:
    """Each suite's name, and whether it runs only when it is named."""
    _provide_yaml()
    from enginegate.plan.listing import only_when_named, suite_names

    suites = dict.fromkeys(suite_names(_SUITES), False)
    for name in suites:
        with contextlib.suppress(InputError):  # its own session reports that, and the other suites still run
            suites[name] = only_when_named(_SUITES / name)
    return suites


def _provide_yaml() -> None:
    """Make PyYAML importable. The environment that make or pipx gives nox has none, so uv fetches it, once."""
    if importlib.util.find_spec("yaml"):
        return
    if not _YAML_FOLDER.is_dir():
        _YAML_FOLDER.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_YAML_FOLDER.parent) as scratch:
            fetched = Path(scratch, "fetched")
            options = ["--quiet", f"--python={sys.executable}", f"--target={fetched}", *_wheel_folders()]
            if PINS.is_file():
                options.append(f"--constraint={PINS}")
            try:
                subprocess.run([nox.virtualenv.UV, "pip", "install", *options, "pyyaml"], check=True)
            except (OSError, subprocess.CalledProcessError):
                raise InputError("uv could not fetch PyYAML, which reads the suites. Install it beside nox.") from None
            with contextlib.suppress(OSError):  # another nox was quicker
                fetched.rename(_YAML_FOLDER)
    sys.path.append(str(_YAML_FOLDER.resolve()))


def _wheel_folders() -> list[str]:
    """uv ignores pip's settings, so a local wheel folder has to be passed on."""
    return [f"--find-links={link}" for link in os.environ.get("PIP_FIND_LINKS", "").split()]


def _run_module(session: nox.Session, *arguments: str) -> None:
    environment = RUN_ENVIRONMENT | {PARENT_VARIABLE: str(os.getpid())}
    python = "python"
    if session.venv_backend == "none":
        if shutil.which(python) is None:
            python = sys.executable
        # In enginegate's own checkout, nothing need have installed it.
        paths = [str(Path("ci").resolve())]
        if inherited := os.environ.get("PYTHONPATH"):
            paths.append(inherited)
        environment["PYTHONPATH"] = os.pathsep.join(paths)
    session.run(
        python,
        "-m",
        *arguments,
        env=environment,
        interrupt_timeout=_INTERRUPT_SECONDS,
        terminate_timeout=_TERMINATE_SECONDS,
    )


def _remove_reports(*folders: Path) -> None:
    """Remove earlier reports, because an earlier green must not stand in for a run that breaks."""
    for folder in folders:
        for name in ("junit.xml", "summary.json", "summary.md", "index.html"):
            (folder / name).unlink(missing_ok=True)
