"""ci.yaml: the runners that a team has."""

import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from enginegate.backends import BackendSpec, choose_backend
from enginegate.errors import InputError, unknown
from enginegate.plan.files import YamlFile
from enginegate.plan.machine import Machine, described_machine
from enginegate.plan.records import Keyword, Record, VariableValue
from enginegate.plan.schema import FORMAT_VERSION, Names, Version
from enginegate.plan.settings import Positive

FILE_NAME = "ci.yaml"
CPU = "cpu"
_FIRST_LINE = "1.2"


def _backend(name: str) -> str:
    try:
        return choose_backend(name or "''").name
    except InputError as error:
        raise ValueError(str(error)) from None


def _gpus(text: str) -> str:
    try:
        if not described_machine(text).gpus:
            raise ValueError("name the GPUs, such as 2xH100. The CPU runner goes under `cpu`")
    except InputError as error:
        raise ValueError(str(error).removeprefix("--machine").lstrip(": ")) from None
    return text


def _folder(text: str) -> str:
    if not re.fullmatch(r"(/[\w.-]+)+/?", text):
        raise ValueError("expected an absolute path of letters, digits, '_', '.' and '-', such as /var/lib/enginegate")
    return text.rstrip("/")


def _job_name(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,39}", name):
        raise ValueError(f"'{name}' goes into job names: use up to 40 letters, digits, '_' and '-'")
    return name


def _variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError(f"'{name}' cannot name a variable: use letters, digits and '_'")
    return name


_Backend = Annotated[Keyword, AfterValidator(_backend)]
_Folder = Annotated[str, AfterValidator(_folder)]


class Runner(Record):
    """A CI runner. With no more than these keys, it is the CPU runner."""

    backend: _Backend = "torch"
    labels: Names = ()
    """GitLab's tags and GitHub's labels. With any, the runner is taken to be self-hosted."""
    image: str | None = None
    setup: Names = ()
    """Shell commands that come before make."""
    env: dict[Annotated[str, AfterValidator(_variable)], VariableValue] = Field(default_factory=dict)
    """An empty value removes one of our variables."""
    host_folder: _Folder | None = None
    """Outlives the jobs of one host, and holds its store, models and GPU leases. Without it, the platform's cache."""

    def backend_spec(self) -> BackendSpec:
        """The runner's backend, whatever is installed here."""
        return choose_backend(self.backend).for_line(_FIRST_LINE)

    def described(self) -> Machine:
        """The runner's hardware."""
        return described_machine("cpu")


class GpuRunner(Runner):
    """A CI runner with GPUs."""

    machine: Annotated[str, AfterValidator(_gpus)]
    name: Annotated[Keyword, AfterValidator(_job_name)] | None = None
    backend: _Backend = "trtllm"
    line: Annotated[Literal["1.2", "1.3", "1.4"], BeforeValidator(lambda value: str(value).strip())] = "1.2"
    host_folder: _Folder = "/var/lib/enginegate"
    judge_on: Keyword | None = None
    """Another runner's name, or `cpu`. This one's jobs then only record, and jobs on that one judge."""

    @property
    def id(self) -> str:
        return re.sub(r"[^a-z0-9_]+", "-", self.name or f"gpu-{self.machine.strip().lower()}")

    @property
    def ngc_image(self) -> str | None:
        """The image in which the makers of the runner's engine ship it, if there is one."""
        return self.backend_spec().image()

    def backend_spec(self) -> BackendSpec:
        return choose_backend(self.backend).for_line(self.line)

    def described(self) -> Machine:
        return described_machine(self.machine)


class CiFile(Record):
    """ci.yaml: a team's runners, and how the work is split among them."""

    version: Version = FORMAT_VERSION
    shard_minutes: Positive = 30
    """How long a shard should take."""
    only_changes: bool = True
    """Merge requests run only the cases whose inputs they change."""
    gpu_jobs: bool | None = None
    """Whether pipelines run their GPU jobs. Without it, the CI variable ENGINEGATE_GPU decides in each pipeline."""
    cpu: Runner = Runner()
    gpus: tuple[GpuRunner, ...] = tuple(GpuRunner(machine=f"{count}xH100") for count in (1, 2, 4))
    """A case goes to the first that it fits, of those with one backend and line."""

    @model_validator(mode="after")
    def _distinct(self) -> "CiFile":
        ids = [CPU, *(runner.id for runner in self.gpus)]
        if twice := next((name for name in ids if ids.count(name) > 1), None):
            raise ValueError(f"two runners are called '{twice}'. Give one another `name`")
        for runner in self.gpus:
            if runner.judge_on == runner.id:
                raise ValueError(f"the judge_on of '{runner.id}' is that runner itself. Name another, or drop the key")
            if runner.judge_on is not None and runner.judge_on not in ids:
                others = [name for name in ids if name != runner.id]
                raise ValueError(f"the judge_on of '{runner.id}': {unknown('runner', runner.judge_on, others)}")
        return self

    @classmethod
    def read(cls, suites: Path) -> "CiFile":
        path = suites / FILE_NAME
        if not path.exists() and (near := next(suites.glob("[cC][iI].[yY]*[mM][lL]"), None)):
            raise InputError(f"{near} would be ignored. Rename it to {FILE_NAME}.")
        return YamlFile.read(path).parse(cls) if path.exists() else cls()

    @property
    def runners(self) -> dict[str, Runner]:
        return {CPU: self.cpu} | {runner.id: runner for runner in self.gpus}
