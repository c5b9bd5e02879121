"""The libraries that resolve beside a line of TensorRT-LLM work together, and are the ones under test."""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

pytestmark = pytest.mark.integration
ROOT = Path(__file__).parents[2]
LINE = os.environ.get("STANDIN_LINES", "")
only_in_a_lines_session = pytest.mark.skipif(len(LINE.split()) != 1, reason="`make lines` installs a line's libraries")

LIBRARIES = ("accelerate", "numpy", "nvidia-modelopt", "peft", "pyarrow", "scipy", "setuptools", "transformers")
MODULES = (
    *("numpy", "pyarrow.parquet", "scipy.stats", "setuptools", "rouge_score.rouge_scorer", "llguidance"),
    *("torch", "torchao", "transformers", "accelerate", "datasets", "diffusers", "peft"),
    *("modelopt.torch.quantization", "modelopt.torch.export"),
    # ModelOpt only warns when it cannot load these.
    *("modelopt.torch.opt.plugins.transformers", "modelopt.torch.quantization.plugins.huggingface"),
)


def pins(line):
    """The version of each package that a line's constraints give this Python."""
    rows = (ROOT / f"ci/constraints-{line}.txt").read_text().splitlines()
    requirements = [Requirement(row) for row in rows if not row.startswith("#")]
    applying = [one for one in requirements if one.marker is None or one.marker.evaluate()]
    return {one.name: str(one.specifier).removeprefix("==") for one in applying}


@only_in_a_lines_session
def test_the_libraries_import_together():
    code = f"import {', '.join(MODULES)}"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@only_in_a_lines_session
def test_the_installed_libraries_were_resolved_beside_the_release():
    pinned = pins(LINE)
    assert pinned.get("tensorrt-llm", "").startswith(f"{LINE}.")
    assert {name: importlib.metadata.version(name) for name in LIBRARIES} == {name: pinned[name] for name in LIBRARIES}


def test_1_4_gets_the_libraries_of_1_3():
    """When it no longer does, it needs a place in the noxfile's LINES."""
    older, newer = pins("1.3"), pins("1.4")
    names = (*LIBRARIES, "llguidance", "torch", "torchao")
    assert {name: newer[name] for name in names} == {name: older[name] for name in names}
