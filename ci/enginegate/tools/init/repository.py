"""The files of a new repository, and a way to put them in place that overwrites nothing."""

import contextlib
import hashlib
import importlib.metadata
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import yaml

from enginegate.errors import InputError, SetupError
from enginegate.tools.init.fitting import Fitting
from enginegate.tools.init.schemas import schema_files

_ASK = "Name its git URL, wheel or folder with --from."
_SCHEMES = re.compile(r"(git\+)?(https?|file)|git\+(ssh|git)")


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
    record = json.loads(direct_url)
    url, fragment = _without_credentials(record["url"]), {}
    if source := record.get("vcs_info"):
        url = f"{source['vcs']}+{url}@{source['commit_id']}"
    elif url.startswith("file:"):
        url = _of_path(Path(url2pathname(urlsplit(url).path)))
    elif digest := record.get("archive_info", {}).get("hashes", {}).get("sha256"):
        fragment["sha256"] = digest
    if "subdirectory" in record:
        fragment["subdirectory"] = record["subdirectory"]
    joined = "&".join(f"{name}={value}" for name, value in fragment.items())
    return f"{url}{'&' if '#' in url else '#'}{joined}" if joined else url


def named_origin(given: str) -> str:
    """No message here repeats a URL, which may hold a secret."""
    if ":" not in given or Path(given).exists():
        return _of_path(Path(given).expanduser())
    if not _SCHEMES.fullmatch(given.partition("://")[0]) or not re.fullmatch(r"[^\s\[\]]+", given):
        raise InputError("--from takes a wheel, a folder, or a URL such as git+https://HOST/enginegate.git@COMMIT.")
    if _without_credentials(given) != given.partition("#")[0]:
        raise InputError("--from is committed, so it takes no credentials or query. Leave those to git or .netrc.")
    return given


def is_local(origin: str) -> bool:
    return origin.startswith(("file:", "git+file:"))


def _of_path(path: Path) -> str:
    if path.is_file() and path.name.endswith((".whl", ".tar.gz")):
        return f"{path.resolve().as_uri()}#sha256={hashlib.sha256(path.read_bytes()).hexdigest()}"
    if (path / "ci/enginegate").is_dir():
        return path.resolve().as_uri()
    raise InputError(f"{path} is neither a wheel of enginegate nor a checkout of it. {_ASK}")


def _without_credentials(url: str) -> str:
    """A token may stand as the user or in the query. Only ssh needs its user, and that is no secret."""
    parts = urlsplit(url)
    host = parts.netloc.rpartition("@")[2]
    user = f"{parts.username}@" if parts.username and parts.scheme.endswith("ssh") else ""
    return f"{parts.scheme}://{user}{host}{parts.path}"


_HERE = Path(__file__).parent
_PLAIN = ("noxfile.py", "Makefile", ".gitignore", ".dockerignore", "tests/test_plan.py")
_OWN_TESTS = {"multi_gpu": "ranks", "fp8": "quantized", "quantization": "quantized", "lora": "adapters"}


def repository_files(fitting: Fitting, origin: str) -> dict[str, str]:
    """The text of each, under its path. The CI files are made from these."""
    dockerfile = _shipped("docker/Dockerfile").replace("ENGINEGATE=.", "ENGINEGATE=--requirement=requirements.txt")
    files = {name: _template(name) for name in _PLAIN} | {
        "README.md": _template("README.md", model=fitting.name, suites=" ".join(fitting.suites)),
        "pyproject.toml": _template("pyproject.toml", torch=_extra("torch"), trtllm=_extra("trtllm")),
        "requirements.txt": _template("requirements.txt", origin=origin),
        "ci/constraints.txt": _shipped("ci/constraints.txt"),
        "Dockerfile": dockerfile,
        "suites/models.yaml": _yaml(fitting.catalogue, "models.schema.json"),
        "suites/waives.txt": "# version: 1\n",
    }
    for name, suite in fitting.suites.items():
        own = _template(f"{_OWN_TESTS[name]}.py") if name in _OWN_TESTS else ""
        files[f"suites/{name}/suite.yaml"] = _yaml(suite, "../suite.schema.json")
        files[f"suites/{name}/test_{name}.py"] = "\n\n".join(filter(None, (_template("suite.py"), own)))
    return files | {f"suites/{name}": text for name, text in schema_files().items()}


def write_new(root: Path, files: Mapping[str, str]) -> None:
    """All of the files or none."""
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
    text = (_HERE / "templates" / f"{Path(name).name.lstrip('.')}.in").read_text(encoding="utf-8")
    return re.sub(r"@(\w+)@", lambda found: values[found[1]], text)


def _shipped(name: str) -> str:
    """A wheel has the file beside this one. An editable install has it in the checkout."""
    beside = _HERE / Path(name).name
    return (beside if beside.is_file() else _HERE.parents[3] / name).read_text(encoding="utf-8")


def _extra(name: str) -> str:
    """The libraries of one of our extras, as the items of a TOML list."""

    def libraries() -> Iterator[str]:
        for line in importlib.metadata.requires("enginegate") or ():
            library, _, marker = line.partition(";")
            if re.search(f"extra == ['\"]{name}['\"]", marker) and not library.startswith("tensorrt-llm"):
                yield json.dumps(library.strip())

    try:
        return ", ".join(libraries())
    except importlib.metadata.PackageNotFoundError:
        raise SetupError("init needs an installed enginegate. Run `pip install .` in its checkout.") from None


def _yaml(data: dict[str, Any], schema: str) -> str:
    # Through JSON, so that a list used twice is written twice and not as an alias.
    text = yaml.safe_dump(json.loads(json.dumps(data)), sort_keys=False, default_flow_style=None, width=120)
    return f"# yaml-language-server: $schema={schema}\n{text}"
