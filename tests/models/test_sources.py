import json

import pytest
from huggingface_hub.utils import filter_repo_objects

from enginegate.artifacts.sources import locate, shape_of
from enginegate.errors import InputError
from enginegate.plan.schema import Model
from enginegate.plan.suite import read_catalogue, suites_folder


def test_the_models_root_comes_before_the_hub(tmp_path, monkeypatch):
    folder = tmp_path / "nested" / "tiny"
    folder.mkdir(parents=True)
    for name in ("config.json", "model.safetensors"):
        (folder / name).touch()
    monkeypatch.setenv("LLM_MODELS_ROOT", str(tmp_path))
    assert locate(Model(source="org/name", root_path="nested/tiny")) == folder
    monkeypatch.setenv("LLM_MODELS_ROOT", str(tmp_path / "typo"))
    with pytest.raises(InputError, match="LLM_MODELS_ROOT"):
        locate(Model(source="org/name"))


def test_no_network_gets_one_message(command, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))
    done = command("check", "EleutherAI/pythia-14m")
    assert done.returncode == 3
    assert "the hub could not be reached" in done.stderr
    assert done.stderr.count("\n") == 1


def test_the_shapes_in_the_catalogue_are_the_models_own(cli):
    """For the torch backend's models. The others are large, and many are gated."""
    small = {
        case["model"] for case in json.loads(cli("plan", "--tier", "nightly", "--backend", "torch", "--json").stdout)
    }
    declared = [model for name, model in read_catalogue(suites_folder(None)).items() if model.shape and name in small]
    assert declared
    assert [model.shape for model in declared] == [shape_of(model) for model in declared]


def test_mistrals_second_copy_of_the_weights_is_not_fetched(tmp_path, monkeypatch):
    needed = ["config.json", "model-00001-of-00001.safetensors", "model.safetensors.index.json"]
    served = [*needed, "consolidated.safetensors", "consolidated-00001-of-00002.safetensors", "original/a.safetensors"]

    def download(name, allow_patterns, ignore_patterns, **_):
        for file in filter_repo_objects(served, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns):
            (tmp_path / file).touch()
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert sorted(file.name for file in locate(Model(source="mistralai/Mistral-7B-v0.3")).iterdir()) == needed
