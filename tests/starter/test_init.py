import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from enginegate.errors import InputError
from enginegate.tools.init.repository import named_origin, recorded_origin

URL = "git+https://git.example/enginegate.git@0123abc"
NINE_HEADS = {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 576, "intermediate_size": 1000}


@pytest.fixture
def init(cli):
    return lambda model, *flags: cli("init", "new", "--model", model, "--from", URL, *flags)


def smoke_cases(cli, backend):
    done = cli("plan", "--suites", "new/suites", "--backend", backend, "--json")
    assert "; 0 left out" in done.stderr
    return {row["suite"]: row["settings"] for row in json.loads(done.stdout)}


def test_the_suites_fit_the_model(cli, init, model, validate):
    assert init(model("phi3", dtype="bfloat16", **NINE_HEADS)).returncode == 0
    assert validate(Path("new/suites")) == 6
    on_torch = smoke_cases(cli, "torch")
    assert (on_torch["multi_gpu"]["tp"], on_torch["quantization"]["quant"]) == (3, "int8_wo")
    assert {settings["dtype"] for settings in smoke_cases(cli, "trtllm").values()} == {"bfloat16"}
    assert yaml.safe_load(Path("new/suites/models.yaml").read_text())["models"]["My-model"]["lora_targets"] == [
        "qkv_proj"
    ]
    assert f"enginegate @ {URL}\n" in Path("new/requirements.txt").read_text()


def test_a_large_model_is_kept_off_the_cpu(cli, init, model):
    assert "needs a GPU" in init(model("llama", num_hidden_layers=4000)).stdout
    rows = json.loads(cli("plan", "--suites", "new/suites", "--backend", "torch", "--tier", "pr", "--json").stdout)
    on_cpu = [row for row in rows if row["device"]]
    assert {row["model"] for row in on_cpu} == {"cpu-miniature"}
    assert {row["suite"] for row in on_cpu} == {row["suite"] for row in rows}


def test_its_pipelines_are_those_that_it_would_generate(cli, init, model, monkeypatch):
    init(model())
    monkeypatch.chdir("new")
    assert [cli("ci", platform, "--check").returncode for platform in ("gitlab", "github")] == [0, 0]


SERVER = "http://127.0.0.1:8000"
"""`init` and `plan` send it nothing."""
USUAL = "single_gpu multi_gpu fp8 quantization lora"


@pytest.mark.parametrize(
    ("flags", "backend", "suites", "platforms"),
    [
        ("", "torch", USUAL, "gitlab github"),
        ("--backend trtllm --ci github --suites lora,FP8", "trtllm", "fp8 lora", "github"),
        ("--backend tensorrt --ci gitlab", "tensorrt", "single_gpu", "gitlab"),
        (f"--url {SERVER}/v1 --suites perf single_gpu --ci none", "openai", "single_gpu perf", ""),
        ("--backend torch --suites perf", "torch", "perf", "gitlab github"),
    ],
)
def test_a_repository_has_what_was_chosen(cli, init, model, validate, monkeypatch, flags, backend, suites, platforms):
    assert init(model(), *flags.split()).returncode == 0
    monkeypatch.chdir("new")
    assert validate(Path("suites")) == len(suites.split()) + 1
    planned = cli("plan", *suites.split(), "--backend", backend, "--tier", "pr", "--json")
    assert {row["suite"] for row in json.loads(planned.stdout)} == set(suites.split())
    assert "; 0 left out" in planned.stderr

    written = {"gitlab": Path(".gitlab-ci.yml").exists(), "github": Path(".github").exists()}
    assert [platform for platform in written if written[platform]] == platforms.split()
    for platform in platforms.split():
        done = cli("ci", platform, "--check")
        assert (done.returncode, f"{backend} backend" in done.stdout) == (0, True)

    readme = Path("README.md").read_text()
    named = re.findall(r"[\w./*]+\.(?:yaml|yml|txt|toml|py|json|xml|html)\b", readme)
    assert len(named) >= 5 and [name for name in named if not list(Path().glob(name))] == []
    assert re.findall(r"enginegate ci (\w+)", readme) == platforms.split()

    make = ["make", "--dry-run", "--no-print-directory"]
    recipes = subprocess.check_output([*make, "smoke", suites.split()[0], "test", "NOX=nox"], text=True)
    chosen = [f"--backend {backend}" in line for line in recipes.splitlines()]
    assert chosen == [bool(flags), bool(flags), False]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--backend openai", "needs the server's --url"),
        (f"--backend torch --url {SERVER}", "--url describes a server"),
        ("--served-model m", "--served-model describes a server"),
        ("--url localhost:8000", "--url: expected a URL"),
        ("--url http://me:hunter2@127.0.0.1", "takes no credentials"),
        ("--backend torhc", "Did you mean 'torch'?"),
        ("--dtype float8", "--dtype: unknown dtype"),
        ("--suites pref", "Did you mean 'perf'?"),
        ("--suites ,", "unknown suite"),
        (f"--url {SERVER} --suites fp8", "cannot do for a running server"),
        ("--backend tensorrt --suites single_gpu lora", "there can be no lora suite"),
    ],
)
def test_a_choice_that_cannot_be_met_writes_nothing(init, model, flags, message):
    done = init(model(), *flags.split())
    assert (done.returncode, Path("new").exists()) == (2, False)
    assert message in done.stderr and "hunter2" not in done.stderr


def test_the_smoke_tier_of_single_gpu_has_every_check_of_the_check_command(cli, init, model):
    """With no GPU to be had, each check ends at once."""

    def tests(*command):
        cli(*command, "--require", "gpu")
        cases = json.loads(Path("reports/summary.json").read_text())["cases"]
        return [case["name"].partition("[")[0] for case in cases]

    init(folder := model())
    run = ("run", "single_gpu", "--suites", "new/suites")
    assert tests(*run) == tests("check", folder, "--beams", "1")
    assert set(tests(*run, "--tier", "nightly")) == set(tests("check", folder))


def test_a_suite_that_could_run_nothing_is_left_out_aloud(cli, init, model):
    assert "no multi_gpu suite: transformers cannot split gpt2" in init(model("gpt2")).stdout
    assert set(smoke_cases(cli, "torch")) == {"single_gpu", "fp8", "quantization", "lora"}


@pytest.mark.parametrize("name", ["README.md", "suites", ".gitlab-ci.yml"])
def test_nothing_is_written_when_anything_is_in_the_way(init, model, name):
    (path := Path("new", name)).parent.mkdir(parents=True)
    path.symlink_to("nowhere")
    before = set(Path("new").rglob("*"))
    done = init(model())
    assert (done.returncode, set(Path("new").rglob("*"))) == (2, before)
    assert f"these exist: {path}." in done.stderr


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"quantization_config": {"quant_method": "hqq"}}, "hqq"), ({"hidden_size": None}, "causal language model")],
)
def test_a_model_that_cannot_be_checked_writes_nothing(init, model, changes, message):
    done = init(model(**changes))
    assert (done.returncode, Path("new").exists()) == (2, False)
    assert message in done.stderr


@pytest.mark.parametrize(
    ("url", "rest", "pinned"),
    [
        (
            "https://secret@h.example/e.git",
            {"vcs_info": {"vcs": "git", "commit_id": "c"}},
            "git+https://h.example/e.git@c",
        ),
        ("ssh://git:secret@h.example/e", {"vcs_info": {"vcs": "git", "commit_id": "c"}}, "git+ssh://git@h.example/e@c"),
        (
            "https://me:secret@h.example/e.zip?token=secret",
            {"archive_info": {"hashes": {"sha256": "f"}}, "subdirectory": "s"},
            "https://h.example/e.zip#sha256=f&subdirectory=s",
        ),
    ],
)
def test_the_pin_holds_no_credential(url, rest, pinned):
    assert recorded_origin(json.dumps({"url": url, **rest})) == pinned
    assert named_origin(pinned) == pinned
    with pytest.raises(InputError, match="no credentials") as refusal:
        named_origin(url.replace("ssh:", "git+ssh:"))
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("name", ["enginegate", "enginegate==0.1.0"])
def test_an_index_is_never_the_origin(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="--from"):
        named_origin(name)


@pytest.mark.integration
def test_docker_smoke_builds_then_runs_and_fails_with_the_run(init, model, tmp_path):
    """The engine here only takes notes, and ends as a failed check does."""
    init(model())
    Path("new/requirements.txt").unlink()
    (engine := tmp_path / "engine").write_text('#!/bin/sh\necho "$@" >> calls\n[ "$1" = build ]\n')
    engine.chmod(0o755)
    folders = {name: str(tmp_path / name) for name in ("HF_HUB_CACHE", "ENGINEGATE_LEASES")}
    command = ["make", "docker-smoke", "BASE=python:3.11", "ARGS=fp8", f"NOX={sys.executable} -m nox --no-venv"]
    done = subprocess.run(command, cwd="new", env=os.environ | folders | {"ENGINEGATE_CONTAINER": str(engine)})
    build, run = (call for call in Path("new/calls").read_text().splitlines() if call != "--version")
    assert build.startswith("build --file=Dockerfile --tag=localhost/new-smoke --build-arg=BASE=python:3.11")
    assert run.endswith(" localhost/new-smoke enginegate run fp8")
    assert done.returncode != 0
