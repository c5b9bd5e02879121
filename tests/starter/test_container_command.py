import os
from pathlib import Path

import pytest

from enginegate.errors import InputError, SetupError
from enginegate.tools.container import build_options, container_command, make_shared_folders


@pytest.fixture
def engines(tmp_path, monkeypatch):
    """A bare environment whose PATH has only the programs named."""
    monkeypatch.chdir(tmp_path)
    names = {"PATH": tmp_path, "HOME": tmp_path / "home", "ENGINEGATE_LEASES": tmp_path / "leases"}
    monkeypatch.setattr(os, "environ", {name: str(value) for name, value in names.items()})
    return lambda *names: [(tmp_path / name).touch(0o755) for name in names]


@pytest.mark.parametrize(
    ("installed", "devices"), [(("docker", "podman"), "--gpus=all"), (("podman",), "--device=nvidia.com/gpu=all")]
)
def test_each_engine_gets_its_own_flag_for_gpus(engines, installed, devices):
    engines(*installed)
    command = container_command("gate:1", ["enginegate", "run"], gpus=True)
    assert [*command[:2], *command[-3:]] == [installed[0], "run", "gate:1", "enginegate", "run"]
    assert {devices, "--shm-size=16g", f"--user={os.getuid()}:{os.getgid()}"} <= set(command)
    assert devices not in container_command("gate:1", [], gpus=False)


def test_only_folders_that_exist_are_mounted(engines, tmp_path):
    def mounted():
        return [part.split("=")[1].split(":")[0] for part in container_command("a", [], gpus=False) if "--vol" in part]

    engines("docker")
    assert mounted() == [str(tmp_path)]
    make_shared_folders()
    folders = ("", "home/.cache/enginegate", "home/.cache/huggingface/hub", "leases")
    assert mounted() == [str(tmp_path / folder) for folder in folders]


def test_secrets_go_by_name(engines):
    engines("docker")
    os.environ.update(HF_TOKEN="hunter2", PIP_INDEX_URL="https://me:hunter2@index.example/simple")
    parts = [*container_command("a", [], gpus=False), *build_options("a", Path("Dockerfile"), {})]
    assert {"--env=HF_TOKEN", "--secret=id=index,env=PIP_INDEX_URL"} <= set(parts)
    assert "hunter2" not in " ".join(parts)


def test_no_engine_and_a_bad_image_are_explained(engines):
    with pytest.raises(SetupError, match="neither docker nor podman"):
        container_command("a", [], gpus=False)
    engines("docker")
    with pytest.raises(InputError, match="not the name of an image"):
        container_command("--privileged", [], gpus=False)


@pytest.mark.parametrize(
    ("version", "linked", "is_podman"),
    [
        ("podman version 5.2.2", False, True),
        ("docker version 5.2.2", True, True),
        ("Docker version 27.3", False, False),
    ],
)
def test_a_docker_that_is_podman_gets_podmans_flags(engines, tmp_path, monkeypatch, version, linked, is_podman):
    program = tmp_path / ("podman-remote" if linked else "docker")
    program.write_text(f"#!/bin/sh\necho {version}\n")
    program.chmod(0o755)
    if linked:
        (tmp_path / "docker").symlink_to(program)
    monkeypatch.setattr(os, "getuid", lambda: 1000)
    command = container_command("a", [], gpus=True)
    assert (command[0], "--userns=keep-id" in command, "--gpus=all" in command) == ("docker", is_podman, not is_podman)
