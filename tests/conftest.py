import json
import os
import shutil
import subprocess
import sys
import textwrap
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import settings

from enginegate.artifacts.miniatures import CONFIGS
from enginegate.artifacts.sources import shape_of
from enginegate.backends.torch.spec import TORCH
from enginegate.cli import main
from enginegate.harness.context import CaseContext
from enginegate.harness.session import Session
from enginegate.plan.case import Case
from enginegate.plan.schema import Model
from enginegate.plan.settings import Settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ENGINEGATE_CACHE", str(tmp_path_factory.mktemp("store")))
        patch.setenv("OMP_NUM_THREADS", "1")  # miniatures gain nothing from threads, which spin while they wait
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        # The arguments of the make that runs these tests must not reach a make that they run.
        for name in ("LLM_MODELS_ROOT", "MAKEFLAGS", "MAKEOVERRIDES", "ARGS", "NOX"):
            patch.delenv(name, raising=False)
        patch.setenv("PYTHONPATH", str(Path(__file__).parent / "runtime"), prepend=":")  # workers import misbehaving
        yield


@pytest.fixture(scope="session")
def session(private_environment, tmp_path_factory):
    """Real workers, kept warm for the whole test run."""
    with Session(backend=TORCH, logs=tmp_path_factory.mktemp("logs")) as session:
        yield session


@pytest.fixture(scope="session")
def open_case(session):
    """Takes a miniature's family, a hub name or a folder, then fields of Settings and of Case."""

    def as_model(name):
        return Model(miniature=name) if name in CONFIGS else Model(source=str(name))

    def open_case(model, reference=None, **fields):
        chosen = Settings(**{name: fields.pop(name) for name in list(fields) if name in Settings.model_fields})
        case = Case(
            id="case",
            suite="tests",
            model_name="model",
            model=as_model(model),
            shape=shape_of(as_model(model)),
            settings=chosen,
            reference=as_model(reference) if reference else None,
            **fields,
        )
        return CaseContext(session, case)

    return open_case


@pytest.fixture(scope="session")
def llama(open_case):
    """The folder of the Llama miniature."""
    return open_case("llama").artifacts.source


@pytest.fixture(scope="session")
def program():
    """Finds a program on PATH. Without it the test skips, unless ENGINEGATE_REQUIRE_PROGRAMS is set, as in CI."""

    def program(name):
        if not shutil.which(name):
            (pytest.fail if os.environ.get("ENGINEGATE_REQUIRE_PROGRAMS") else pytest.skip)(f"{name} is not on PATH")
        return shutil.which(name)

    return program


@pytest.fixture
def edited(tmp_path):
    """Copies a folder, then changes its config.json and, through a function, its tensors."""

    def edited(folder, tensors=None, **config):
        copy = Path(shutil.copytree(folder, tmp_path / f"copy {len(list(tmp_path.iterdir()))}"))
        if config:
            path = copy / "config.json"
            path.write_text(json.dumps(json.loads(path.read_text()) | config))
        if tensors:
            from safetensors.torch import load_file, save_file

            (file,) = copy.glob("*.safetensors")
            weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
            tensors(weights)
            save_file(weights, file, metadata={"format": "pt"})
        return copy

    return edited


@pytest.fixture
def bytes_read(monkeypatch):
    """For each stored tensor, how much of it has been read."""
    from enginegate.modeling.weights.stored import Part

    counts = Counter()
    read_into = Part.read_into

    def counting(part, buffer, start):
        counts[part] += len(buffer)
        read_into(part, buffer, start)

    monkeypatch.setattr(Part, "read_into", counting)
    return counts


@pytest.fixture
def suites(tmp_path):
    """Writes a suites folder with one suite named `demo`."""

    def suites(suite, tests="", models="models: {tiny: {miniature: llama}, moe: {miniature: mixtral}}"):
        folder = tmp_path / "my suites"
        (folder / "demo").mkdir(parents=True, exist_ok=True)
        (folder / "models.yaml").write_text(textwrap.dedent(models))
        (folder / "demo" / "suite.yaml").write_text(textwrap.dedent(suite))
        (folder / "demo" / "test_demo.py").write_text(textwrap.dedent(tests))
        return folder

    return suites


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def cli(*arguments):
        code = main(list(map(str, arguments)))
        return subprocess.CompletedProcess(arguments, code, *capsys.readouterr())

    return cli


@pytest.fixture
def command(tmp_path):
    """Runs a command as a user does, in an empty folder, and adds the `summary` that it left."""

    def command(*arguments):
        program = [sys.executable, "-m", "enginegate", *map(str, arguments)]
        done = subprocess.run(program, cwd=tmp_path, capture_output=True, text=True, timeout=600)
        summary = tmp_path / "reports" / "summary.json"
        done.summary = json.loads(summary.read_text()) if summary.exists() else None
        return done

    return command
