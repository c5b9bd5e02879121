"""What ENGINEGATE_TRTLLM and the `trtllm` extra install beside TensorRT-LLM."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import nox
import pytest
from packaging.requirements import Requirement

from enginegate.sessions import TRTLLM_LIMITS

ROOT = Path(__file__).parents[2]


def wheel_that_needs(folder, version, requirement):
    """An empty wheel with TensorRT-LLM's name and one of its published requirements."""
    path = folder / f"tensorrt_llm-{version}-py3-none-any.whl"
    files = {
        "METADATA": f"Metadata-Version: 2.1\nName: tensorrt-llm\nVersion: {version}\nRequires-Dist: {requirement}\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
    }
    with zipfile.ZipFile(path, "w") as wheel:
        for name, text in files.items():
            wheel.writestr(f"tensorrt_llm-{version}.dist-info/{name}", text)
    return path


@pytest.mark.integration
@pytest.mark.parametrize(("version", "numpy"), [("1.2.1", "numpy<2"), ("1.4.0rc1", "numpy>=2,<2.4")])
def test_a_suites_environment_imports_though_its_repository_sets_no_limits(tmp_path, version, numpy):
    (tmp_path / "suites/demo").mkdir(parents=True)
    (tmp_path / "suites/demo/suite.yaml").touch()
    (tmp_path / "requirements.txt").write_text("numpy\n")
    (tmp_path / "pyproject.toml").write_text('[dependency-groups]\nbeside-trtllm = ["pyarrow"]\n')
    (tmp_path / "noxfile.py").write_text("from enginegate.sessions import Pipeline\n\nPipeline()\n")
    environment = os.environ | {"ENGINEGATE_TRTLLM": str(wheel_that_needs(tmp_path, version, numpy))}

    install = [sys.executable, "-m", "nox", "--sessions", "demo", "--install-only"]
    done = subprocess.run(install, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    code = "import numpy, pyarrow.parquet; print(numpy.__version__)"
    done = subprocess.run([tmp_path / ".nox/trtllm/demo/bin/python", "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.strip() in Requirement(numpy).specifier


def test_the_extra_has_the_libraries_and_the_limits_of_a_suites_environment():
    project = nox.project.load_toml(ROOT / "pyproject.toml")
    extra = project["project"]["optional-dependencies"]["trtllm"]
    group = nox.project.dependency_groups(project, "beside-trtllm")
    assert {Requirement(one).name for one in extra} == {Requirement(one).name for one in (*group, "tensorrt-llm")}
    assert set(TRTLLM_LIMITS) <= set(extra)
