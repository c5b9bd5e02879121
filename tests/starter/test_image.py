"""The Dockerfile, built by buildah on a base that mmdebstrap makes from this machine's own Debian mirror."""

import json
import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from enginegate.tools.container import build_options, container_command, make_shared_folders

ROOT = Path(__file__).parents[2]
UNUSED = ("doc", "locale", "man")
TESTS = """
    import os
    from enginegate.gates import probes

    def test_it(engine, reference):
        assert os.getuid() == 4321
        reference.judge(engine.run(probes.ragged_batch())).require()
"""


@pytest.fixture
def buildah(program, tmp_path):
    """With a store of its own, which takes several GB."""
    store = tmp_path / "containers"
    start = [program("buildah"), "--storage-driver=vfs", f"--root={store}/root", f"--runroot={store}/run"]

    def buildah(*arguments):
        environment = os.environ | {"BUILDAH_ISOLATION": "chroot"}
        done = subprocess.run([*start, *arguments], cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True)
        assert done.returncode == 0, done.stdout
        return done.stdout.strip()

    yield buildah
    shutil.rmtree(store, ignore_errors=True)


@pytest.fixture
def base(buildah, program, tmp_path):
    sources = Path("/etc/apt/sources.list.d").glob("debian.sources")
    release, archive = platform.freedesktop_os_release()["VERSION_CODENAME"], tmp_path / "base.tar"
    options = ["--mode=unshare", "--variant=essential", "--include=python3-pip,passwd,libstdc++6"]
    options += ["--dpkgopt=force-unsafe-io", *(f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in UNUSED)]
    subprocess.run([program("mmdebstrap"), *options, release, archive, *sources], check=True)
    container = buildah("from", "scratch")
    buildah("add", container, archive, "/")
    buildah("config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin", container)
    buildah("commit", "--rm", container, "localhost/base")
    archive.unlink()
    return "localhost/base"


@pytest.mark.integration
def test_a_suite_passes_in_the_image_and_not_as_root(buildah, base, suites, tmp_path, monkeypatch):
    arguments = {"BASE": base, "GROUP": "runtime", "UV_COMPILE_BYTECODE": "0"}
    buildah("build", "--pull-never", *build_options("localhost/gate", Path("docker/Dockerfile"), arguments))
    container = buildah("from", "--pull-never", "localhost/gate")
    assert buildah("run", container, "id", "--user") == "10001"

    # buildah takes the mounts and variables that docker would, for a user whom the image does not know.
    work = tmp_path / "work"
    work.mkdir()
    suites("smoke: [{model: tiny}]", TESTS).rename(work / "suites")
    monkeypatch.chdir(work)
    monkeypatch.setenv("ENGINEGATE_CONTAINER", "buildah")
    for name in ("ENGINEGATE_CACHE", "ENGINEGATE_LEASES", "HF_HUB_CACHE"):
        monkeypatch.setenv(name, str(tmp_path / name))
    make_shared_folders()
    for folder in (work, tmp_path / "ENGINEGATE_CACHE"):
        folder.chmod(0o777)
    options = [part for part in container_command("gate", [], gpus=False) if part.startswith(("--volume", "--env"))]
    bytecode = "--env=PYTHONPYCACHEPREFIX=/tmp/bytecode"
    buildah("run", "--user=4321:4321", bytecode, *options, container, "enginegate", "run")

    summary = json.loads((work / "reports/summary.json").read_text())
    assert (summary["verdict"], summary["counts"]["passed"]) == ("passed", 1)
    assert any((tmp_path / "ENGINEGATE_CACHE").rglob("*.safetensors"))
