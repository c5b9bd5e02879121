import functools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from enginegate.artifacts.miniatures import miniature_config
from enginegate.artifacts.sources import shape_of
from enginegate.backends.trtllm.spec import TrtllmSpec
from enginegate.contract import Job
from enginegate.plan.schema import Model
from enginegate.plan.settings import Settings

HERE = Path(__file__).parent
SUITES = HERE.parents[1] / "suites"
ONLY_1_2 = ("_tensorrt_engine.py", "builder.py", "runtime.py", "quantization.py", "models", "lora_helper.py", "*-build")


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs the stand-in as one line, for child processes."""

    def install(line):
        site = tmp_path / "site"
        shutil.copytree(
            HERE / "standin", site, ignore=shutil.ignore_patterns(*["_torch"] if line == "1.2" else ONLY_1_2)
        )
        for name in ("tensorrt_llm", "tensorrt") if line == "1.2" else ("tensorrt_llm",):
            (site / f"{name}-{line}.dist-info").mkdir()
            (site / f"{name}-{line}.dist-info" / "METADATA").write_text(f"Name: {name}\nVersion: {line}+standin\n")
        monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
        monkeypatch.setenv("PATH", str(site / "bin"), prepend=os.pathsep)
        return site

    return install


@pytest.fixture(scope="session")
def miniature(tmp_path_factory):
    """Makes a family's miniature in this process, stored in bfloat16 as most real models are."""

    @functools.cache
    def miniature(family="llama"):
        from enginegate.modeling.loading import load_model
        from enginegate.modeling.synthetic import make_miniature

        folder = tmp_path_factory.mktemp(family)
        make_miniature(miniature_config(family), folder)
        load_model(folder, "bfloat16").save_pretrained(folder)
        return folder

    return miniature


@pytest.fixture
def load(install, miniature, tmp_path, monkeypatch):
    """Loads a miniature on the stand-in, in this process. Takes fields of Settings and of Job."""
    from enginegate.backends.trtllm.backend import TrtllmBackend

    engines = []
    install_once = functools.cache(install)
    monkeypatch.setenv("ENGINEGATE_SCRATCH", str(tmp_path))
    monkeypatch.setenv("tllm_mpi_size", "1")

    def load(line, family="llama", **fields):
        monkeypatch.syspath_prepend(install_once(line))
        chosen = {name: fields.pop(name) for name in list(fields) if name in Settings.model_fields}
        fixed = TrtllmSpec().settled(None, fields.get("options", {}))
        settings = Settings(**{"dtype": "bfloat16", "runtime": "pytorch"} | chosen | fixed)
        source, shape = miniature(family), shape_of(Model(miniature=family))
        job = Job(source=source, name=family, shape=shape, settings=settings, device="cpu", **fields)
        engines.append(TrtllmBackend().load(source, job))
        return engines[-1]

    yield load
    for engine in engines:
        engine.close()
    for name in [name for name in sys.modules if name.partition(".")[0] == "tensorrt_llm"]:
        del sys.modules[name]


@pytest.fixture
def on_cpu(tmp_path):
    """Runs a command, in a folder with a space in its name, and adds the `cases` of its summary."""

    def on_cpu(*arguments):
        (folder := tmp_path / "my work").mkdir(exist_ok=True)
        command = [sys.executable, HERE / "on_cpu.py", *map(str, arguments)]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=3000)
        summary = folder / "reports" / "summary.json"
        done.cases = json.loads(summary.read_text())["cases"] if summary.exists() else []
        done.said = done.stdout + done.stderr
        assert {file.name for file in folder.iterdir()} <= {"reports"}
        return done

    return on_cpu


@pytest.fixture
def shipped_suites(tmp_path):
    """The suites as shipped, with a miniature in TinyLlama's place."""
    folder = Path(shutil.copytree(SUITES, tmp_path / "suites"))
    catalogue = yaml.safe_load((folder / "models.yaml").read_text())
    targets = catalogue["models"]["tinyllama"]["lora_targets"]
    catalogue["models"]["tinyllama"] = {"miniature": "llama", "lora_targets": targets}
    (folder / "models.yaml").write_text(yaml.safe_dump(catalogue))
    return folder
