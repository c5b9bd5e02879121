"""The files of a new repository, and a way to put them in place that overwrites nothing."""

import contextlib
import importlib.metadata
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from enginegate.errors import InputError, SetupError
from enginegate.starter.fitting import Fitting
from enginegate.starter.schemas import schema_files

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
    return (beside if beside.is_file() else _HERE.parents[2] / name).read_text(encoding="utf-8")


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
