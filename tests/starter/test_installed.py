"""enginegate as a team gets it: from a wheel or a git URL, with no checkout in reach."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.integration
ROOT = Path(__file__).parents[2]


def run(*command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "MAKE"))}
    environment |= variables
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, stdout=subprocess.PIPE, text=True)
    assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.fixture(scope="module")
def installs(program, tmp_path_factory):
    """For a wheel and a git URL: where it is installed, and how a repository must pin it."""
    git, uv, folder = program("git"), program("uv"), tmp_path_factory.mktemp("installs")
    source = folder / "source"
    for name in run(git, "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)
    for step in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit --no-gpg-sign -m test"):
        run(git, *step.split(), cwd=source)
    run(uv, "build", "--wheel", f"--python={sys.executable}", f"--out-dir={folder}", cwd=source)
    (wheel,), url = folder.glob("*.whl"), f"git+{source.as_uri()}"
    for name, origin in {"wheel": wheel, "git": url}.items():
        run(uv, "pip", "install", "--no-deps", f"--python={sys.executable}", f"--target={name}", origin, cwd=folder)
    return {
        "wheel": (folder / "wheel", f"{wheel.as_uri()}#sha256={hashlib.sha256(wheel.read_bytes()).hexdigest()}"),
        "git": (folder / "git", f"{url}@{run(git, 'rev-parse', 'HEAD', cwd=source).strip()}"),
    }


def init(installs, name, model, folder):
    site, pin = installs[name]
    run(sys.executable, "-Bm", "enginegate", "init", "new", "--model", model, cwd=folder, PYTHONPATH=str(site))
    assert f"enginegate @ {pin}\n" in (folder / "new/requirements.txt").read_text()
    return folder / "new"


def test_both_install_the_same_files(installs):
    wheel, git = (
        {path.relative_to(site): path.read_bytes() for path in site.glob("enginegate/**/*") if path.is_file()}
        for site, _ in installs.values()
    )
    assert wheel == git
    assert Path("enginegate/suites/suite.schema.json") in wheel


def test_init_pins_the_commit(installs, model, tmp_path):
    assert (init(installs, "git", model(), tmp_path) / "Dockerfile").is_file()


def test_a_new_repository_passes_and_its_install_runs_the_bundled_suites(installs, llama, tmp_path):
    new = init(installs, "wheel", llama, tmp_path)
    run("make", "lint", "test", f"PYTHON={sys.executable}", cwd=new)
    for name in ("multi_gpu", "fp8", "quantization", "lora"):
        shutil.rmtree(new / "suites" / name)
    run("make", "smoke", cwd=new)
    assert json.loads((new / "reports/summary.json").read_text())["verdict"] == "passed"

    enginegate = new / ".nox/single_gpu/bin/enginegate"
    planned = {row["suite"] for row in json.loads(run(enginegate, "plan", "--json", cwd=tmp_path))}
    assert planned >= {"single_gpu", "multi_gpu", "fp8", "quantization", "lora"}
    run(enginegate, "run", "single_gpu", "-k", "mini-llama and test_generation", cwd=tmp_path)
    assert json.loads((tmp_path / "reports/summary.json").read_text())["counts"]["passed"] == 1
