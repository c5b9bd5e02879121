"""Writes a new repository without overwriting anything, and finds the origin from which it installs enginegate."""

import contextlib
import hashlib
import importlib.metadata
import json
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import yaml

from enginegate.errors import InputError, SetupError
from enginegate.plan.machine import described_machine
from enginegate.plan.schema import FORMAT_VERSION
from enginegate.run.select.runners import CiFile
from enginegate.tools.ci import github, gitlab
from enginegate.tools.ci.files import write_pipelines
from enginegate.tools.init import readme
from enginegate.tools.init.fitting import PERF, SINGLE_GPU, Fitting
from enginegate.tools.init.options import InitOptions
from enginegate.tools.init.schemas import schema_files

_HERE = Path(__file__).parent
_PLAIN = ("noxfile.py", ".gitignore", ".dockerignore")
"""The files whose templates have nothing to fill in."""
_PIPELINES = {"gitlab": gitlab.PATH, "github": github.PATH}
_EVERY_CHECK = "globals().update(checks.every())"
_FEWER_IN_SMOKE = (
    f"# In the smoke tier, the probes for known kinds of defect are left to the {SINGLE_GPU} suite.\n"
    'globals().update(checks.every(triggers_where=lambda case: case.tier != "smoke"))'
)
_ASK = "Name its git URL, wheel or folder with --from."
_SCHEMES = re.compile(r"(git\+)?(https?|file)|git\+(ssh|git)")


def write_repository(options: InitOptions, fitting: Fitting, origin: str) -> int:
    """Write every file of a new repository or none, and return how many there are."""
    # The CI files are planned from the suites, and all must be known before any is written.
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch)
        _write_new(draft, _repository_files(options, fitting, origin))
        if options.platforms:
            write_pipelines(draft)
            for platform in _PIPELINES.keys() - set(options.platforms):
                (draft / _PIPELINES[platform]).unlink()
        made = sorted(path for path in draft.rglob("*") if path.is_file())
        files = {str(path.relative_to(draft)): path.read_text(encoding="utf-8") for path in made}
    _write_new(options.root, files)
    return len(files)


def _repository_files(options: InitOptions, fitting: Fitting, origin: str) -> dict[str, str]:
    """The text of each file but the CI files, under its path."""
    dockerfile = _shipped("docker/Dockerfile").replace("ENGINEGATE=.", "ENGINEGATE=--requirement=requirements.txt")
    only = fitting.only_backend.name if fitting.only_backend else None
    libraries = _extra("torch")
    if only == "tensorrt":
        libraries += ', { include-group = "tensorrt" }'  # the image installs no other group
    flags = {"trtllm": f"--line {fitting.line}"}
    backends = json.dumps([flags.get(backend.name, f"--backend {backend.name}") for backend in options.backends()])
    files = {name: _template(name) for name in _PLAIN} | {
        "README.md": _readme(options, fitting),
        "Makefile": _template("Makefile", backend=f" --backend {only}" if only else ""),
        "tests/test_plan.py": _template("test_plan.py", backends=backends),
        "pyproject.toml": _template("pyproject.toml", torch=libraries, trtllm=_extra("trtllm")),
        "requirements.txt": _template("requirements.txt", origin=origin),
        "ci/constraints.txt": _shipped("ci/constraints.txt"),
        "Dockerfile": dockerfile,
        "suites/models.yaml": _yaml(fitting.catalogue, "models.schema.json"),
        "suites/waives.txt": "# version: 1\n",
    }
    if options.platforms:
        files["suites/ci.yaml"] = _yaml(_runners(options, fitting), "ci.schema.json")
    for name, suite in fitting.suites.items():
        files[f"suites/{name}/suite.yaml"] = _yaml(suite, "../suite.schema.json")
        files[f"suites/{name}/test_{name}.py"] = _tests(name, fitting)
    return files | {f"suites/{name}": text for name, text in schema_files().items()}


def _readme(options: InitOptions, fitting: Fitting) -> str:
    text = _template(
        "README.md",
        model=fitting.name,
        commands=readme.commands(fitting),
        backend=readme.backend(fitting),
        runners=readme.runners_row(options.platforms),
        speed=_template("speed.md") if PERF in fitting.suites else "",
    )
    return text.rstrip() + "\n"


def _tests(suite: str, fitting: Fitting) -> str:
    """The text of a suite's test file."""
    if suite == PERF:
        # A running server has the batch size that it was started with.
        return _template("perf.py") + ("" if fitting.server else _template("batching.py"))
    fewer = suite != SINGLE_GPU and SINGLE_GPU in fitting.suites
    standard = _FEWER_IN_SMOKE if fewer else _EVERY_CHECK
    if suite == "multi_gpu":
        return _template("suite.py", imports="import pytest\n", standard=standard) + _template("ranks.py")
    return _template("suite.py", imports="", standard=standard)


def _runners(options: InitOptions, fitting: Fitting) -> dict[str, Any]:
    """The content of ci.yaml: runners that hold the model, with the repository's own backend where they can run it."""
    usual = CiFile()
    only = fitting.only_backend
    cpu = {"backend": only.name if only and only.runs_on_cpu else usual.cpu.backend}
    machines = [] if options.machine else [gpu.machine for gpu in usual.gpus]
    if fitting.machine and fitting.machine not in machines and described_machine(fitting.machine).gpus:
        machines.append(fitting.machine)
    engine = {"backend": only.name if only else usual.gpus[0].backend}
    if engine["backend"] == "trtllm" and fitting.line != usual.gpus[0].line:
        engine["line"] = fitting.line
    gpus = [{"machine": machine, **engine} for machine in machines]
    # A server has its own GPUs.
    return {"version": FORMAT_VERSION, "cpu": cpu, "gpus": [] if fitting.server else gpus}


def _write_new(root: Path, files: Mapping[str, str]) -> None:
    """Write all of the files or none, and replace nothing."""
    paths = {root / name: text for name, text in files.items()}
    with contextlib.ExitStack() as undo:
        try:
            folders = sorted({folder for path in paths for folder in path.parents if not folder.is_dir()})
            if taken := ", ".join(str(path) for path in (*folders, *paths) if os.path.lexists(path)):
                raise InputError(f"nothing was written, because these exist: {taken}. Move them, or use a new DIR.")
            for folder in folders:
                folder.mkdir()
                undo.callback(folder.rmdir)
            for path, text in paths.items():
                with path.open("x", encoding="utf-8") as file:
                    undo.callback(path.unlink)
                    file.write(text)
        except OSError as error:
            raise InputError(f"cannot write to {root} ({error.strerror}), so nothing was written.") from None
        undo.pop_all()


def _template(name: str, **values: str) -> str:
    """The template for a file, with each @key@ replaced by its value."""
    stem = Path(name).name.lstrip(".")
    text = (_HERE / "templates" / f"{stem}.in").read_text(encoding="utf-8")
    return re.sub(r"@(\w+)@", lambda found: values[found[1]], text)


def _shipped(name: str) -> str:
    """Read one of our own files. A wheel has it beside this one, and an editable install has it in the checkout."""
    file = _HERE / Path(name).name
    if not file.is_file():
        checkout = _HERE.parents[3]
        file = checkout / name
    return file.read_text(encoding="utf-8")


def _extra(name: str) -> str:
    """The libraries of one of our extras, as the items of a TOML list."""
    try:
        requirements = importlib.metadata.requires("enginegate") or []
    except importlib.metadata.PackageNotFoundError:
        raise SetupError("init needs an installed enginegate. Run `pip install .` in its checkout.") from None
    items = []
    for requirement in requirements:
        library, _, marker = requirement.partition(";")
        if re.search(f"extra == ['\"]{name}['\"]", marker) and not library.startswith("tensorrt-llm"):
            items.append(json.dumps(library.strip()))
    return ", ".join(items)


def _yaml(data: dict[str, Any], schema: str) -> str:
    # Through JSON, so that a list used twice is written twice and not as an alias.
    text = yaml.safe_dump(json.loads(json.dumps(data)), sort_keys=False, default_flow_style=None, width=120)
    return f"# yaml-language-server: $schema={schema}\n{text}"


def installed_origin() -> str:
    """The URL that this install came from, with its commit or hash."""
    try:
        record = importlib.metadata.distribution("enginegate").read_text("direct_url.json")
    except importlib.metadata.PackageNotFoundError:
        record = None
    if not record:
        raise InputError(f"this install of enginegate does not record where it came from. {_ASK}")
    return recorded_origin(record)


def recorded_origin(direct_url: str) -> str:
    """The URL for the text of a direct_url.json, which pip writes beside what it installs."""
    record = json.loads(direct_url)
    url = _without_credentials(record["url"])
    fragment = []
    if source := record.get("vcs_info"):
        url = f"{source['vcs']}+{url}@{source['commit_id']}"
    elif url.startswith("file:"):
        url = _file_url(Path(url2pathname(urlsplit(url).path)))
    elif digest := record.get("archive_info", {}).get("hashes", {}).get("sha256"):
        fragment.append(f"sha256={digest}")
    if "subdirectory" in record:
        fragment.append(f"subdirectory={record['subdirectory']}")
    if not fragment:
        return url
    separator = "&" if "#" in url else "#"
    return url + separator + "&".join(fragment)


def named_origin(given: str) -> str:
    """The URL for what --from names. No message here repeats a URL, which may hold a secret."""
    if ":" not in given or Path(given).exists():
        return _file_url(Path(given).expanduser())
    scheme = given.partition("://")[0]
    if not _SCHEMES.fullmatch(scheme) or not re.fullmatch(r"[^\s\[\]]+", given):
        raise InputError("--from takes a wheel, a folder, or a URL such as git+https://HOST/enginegate.git@COMMIT.")
    if _without_credentials(given) != given.partition("#")[0]:
        raise InputError("--from is committed, so it takes no credentials or query. Leave those to git or .netrc.")
    return given


def is_local(origin: str) -> bool:
    return origin.startswith(("file:", "git+file:"))


def _file_url(path: Path) -> str:
    if path.is_file() and path.name.endswith((".whl", ".tar.gz")):
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        return f"{path.resolve().as_uri()}#sha256={digest}"
    if (path / "ci/enginegate").is_dir():
        return path.resolve().as_uri()
    raise InputError(f"{path} is neither a wheel of enginegate nor a checkout of it. {_ASK}")


def _without_credentials(url: str) -> str:
    """The URL without its login, query or fragment.

    A token may stand as the user or in the query. Only ssh needs its user, and that is no secret.
    """
    parts = urlsplit(url)
    host = parts.netloc.rpartition("@")[2]
    user = f"{parts.username}@" if parts.username and parts.scheme.endswith("ssh") else ""
    return f"{parts.scheme}://{user}{host}{parts.path}"
