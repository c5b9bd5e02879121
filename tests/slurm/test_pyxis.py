"""Shards and ranks inside an image. pyxis itself is not here: see `pyxis_stand_in.py`."""

import json
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from enginegate.launch.process.ending import wait_until
from enginegate.launch.slurm.relay import SOCKET_VARIABLE, Relay, on_host
from enginegate.launch.slurm.srun import Srun
from enginegate.run.options import RunOptions
from enginegate.tools.slurm.pyxis import in_image, plan_image

STAND_IN = Path(__file__).with_name("pyxis_stand_in.py")
parse = runpy.run_path(str(STAND_IN))["parse"]
NGC = "nvcr.io/nvidia/tensorrt-llm/release:1.2.1"
IN_IMAGE = """
    import os, shutil

    def test_where(engine):
        assert (os.environ["IN_IMAGE"], shutil.which("srun"), shutil.which("scontrol")) == ("yes", None, None)
        session = engine.context.session
        worker = session.pool.get("engine", 2, {"HF_HUB_CACHE": "ours"}, launcher=session.machine.launcher(2, ()))
        expected = {"SLURMD_NODENAME": ["n1", "n2"], "IN_IMAGE": ["yes"] * 2, "HF_HUB_CACHE": ["ours"] * 2}
        assert {name: worker.call("os:getenv", name, timeout=120) for name in expected} == expected
"""


@pytest.fixture
def planned(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    for variable in ("ENGINEGATE_CACHE", "HF_HUB_CACHE", "ENGINEGATE_LEASES"):
        monkeypatch.setenv(variable, str(tmp_path / variable))
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    return lambda name, mounts=(), **more: plan_image(
        name, mounts, (), RunOptions(command="run", argv=(), out=Path("reports"), **more)
    )


@pytest.mark.parametrize(
    ("name", "source"),
    [
        (NGC, "nvcr.io#nvidia/tensorrt-llm/release:1.2.1"),
        ("docker://nvcr.io#nvidia/pytorch:25.05", "nvcr.io#nvidia/pytorch:25.05"),
        ("registry:5000/gate", "registry:5000#gate"),
        ("library/python:3.12", "library/python:3.12"),
        ("gate.sqsh", "{cwd}/gate.sqsh"),
    ],
)
def test_every_step_has_only_flags_that_pyxis_documents(planned, name, source):
    image, srun = planned(name), Srun(("a", "b")).command(["python3", "--flag"])
    first, own, program = parse(in_image(srun, image.unpacking("job"))[1:])
    assert first["--container-image"] == source.format(cwd=Path.cwd())
    assert (["srun", *own, *program[-2:]], program[0]) == (srun, "/bin/bash")
    later, _, _ = parse(in_image(srun, image.entering("job", ["OMP_NUM_THREADS"]))[1:])
    assert (later["--container-name"], "--container-image" in later) == ("job:no_exec", False)
    assert {"OMP_NUM_THREADS", "ENGINEGATE_CACHE"} <= set(later["--container-env"].split(","))


def test_what_a_run_needs_is_mounted_where_it_lies(planned, tmp_path, monkeypatch):
    for name in ("models", "real", "scratch"):
        (tmp_path / name).mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "real")
    Path("reports").symlink_to(tmp_path / "scratch")
    monkeypatch.setenv("LLM_MODELS_ROOT", "../models")
    image = planned(NGC, ["/data:/data:ro,/a:/b"], suites=tmp_path / "link")
    same = [f"/{name}:/{name}" for name in ("ENGINEGATE_CACHE", "HF_HUB_CACHE", "real", "scratch", "work")]
    expected = {*same, "/models:/models:ro", "/real:/link", "/data:/data:ro", "/a:/b"}
    assert {mount.replace(str(tmp_path), "") for mount in image.mounts} == expected
    assert (image.variables["LLM_MODELS_ROOT"], image.variables["ENGINEGATE_IMAGE"]) == (str(tmp_path / "models"), NGC)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--container-image", NGC], "Add --slurm"),
        (["--slurm", "--container-setup", "true"], "Add --container-image"),
        (["--slurm", "--container-image", NGC], "Name the engine with --backend"),
        (["--slurm", "--backend=torch", "--container-image=--pty"], "neither an image"),
        (["--slurm", "--backend=torch", "--container-image="], "neither an image"),
        (["--slurm", "--backend=torch", "--container-image", NGC, "--container-mounts", "data"], "expected SRC:DST"),
        (["--slurm", "--backend=torch", "--container-image", NGC, "--sbatch", "container-name=a"], "stay on the host"),
        (["--slurm", "--backend=torch", "--container-image", NGC, "--source", "/a,b"], "pyxis cannot mount /a,b"),
    ],
)
def test_a_bad_request_for_an_image_is_explained(cli, planned, flags, message):
    done = cli("run", *flags)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


@pytest.fixture
def relay(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv(SOCKET_VARIABLE, f"{folder}/relay")
        relay = Relay(Path(folder, "relay"), lambda command, inside: (command, inside | {"HOST": "host"}))
        yield relay
        relay.close()


def test_a_relayed_command_has_the_callers_output_and_ends_with_it(relay):
    command = on_host(["sh", "-c", "echo $HOST $OWN; echo oh >&2; exit 5"])
    done = subprocess.run(command, env=os.environ | {"OWN": "image"}, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (5, "host image\n", "oh\n")

    with subprocess.Popen(on_host(["sh", "-c", "echo $$; exec sleep 60"]), stdout=subprocess.PIPE) as caller:
        pid = int(caller.stdout.readline())
        caller.kill()
    assert wait_until(lambda: not psutil.pid_exists(pid), 10, lambda: time.sleep(0.05))


@pytest.fixture
def steps(tmp_path, cluster, monkeypatch):
    """Puts the stand-in in front of srun, and returns what reads its log."""
    log = tmp_path / "host/steps.jsonl"
    (tmp_path / "host/image").mkdir(parents=True)
    (tmp_path / "host/image/bash").symlink_to(shutil.which("bash"))
    script = f'#!/bin/sh\nexec {sys.executable} -S {STAND_IN} {shutil.which("srun")} {log} "$@"\n'
    (tmp_path / "host/srun").write_text(script)
    (tmp_path / "host/srun").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "host"), prepend=":")
    return lambda: [json.loads(line) for line in log.read_text().splitlines()]


@pytest.mark.integration
def test_a_shard_and_its_ranks_run_where_slurm_has_no_commands(steps, submit, suites, tmp_path):
    folder = suites("smoke: [{model: tiny, tp: 2}]", IN_IMAGE)
    image = ["--container-image", NGC, "--container-setup", "echo $IN_IMAGE > set-up-$SLURMD_NODENAME"]
    process = submit("--suites", folder, "--nodes", 2, "--backend=torch", "--sbatch", "gpus=4", *image)
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output + (tmp_path / "reports/shards/1.slurm.log").read_text()
    assert [(tmp_path / f"set-up-{node}").read_text() for node in ("n1", "n2")] == ["yes\n"] * 2
    assert json.loads((tmp_path / "reports/summary.json").read_text())["runs"][0]["image"] == NGC
    unpack, *entered, remove = steps()
    name = unpack["flags"]["--container-name"]
    assert [step["flags"]["--container-name"] for step in entered] == [f"{name}:no_exec"] * 3
    assert all("--gres=gpu:2" in step["own"] for step in (unpack, *entered))
    assert remove["program"] == ["enroot", "remove", "--force", f"pyxis_{name}"]


@pytest.mark.integration
def test_a_cluster_without_pyxis_gives_no_verdict(submit, suites):
    process = submit("--suites", suites("smoke: [{model: tiny}]"), "--backend=torch", "--container-image", NGC)
    output = process.communicate(timeout=600)[0]
    assert (process.returncode, "before its first check" in output) == (3, True), output
    assert "pyxis" in output
