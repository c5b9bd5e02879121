import json

import jsonschema
import pytest
import yaml

from enginegate.artifacts.miniatures import miniature_config


@pytest.fixture
def validate():
    """Checks each YAML file of a suites folder against the schema that its first line names, and counts them."""

    def validate(folder):
        files = [folder / "models.yaml", *folder.glob("*/suite.yaml")]
        for file in files:
            named = file.read_text().splitlines()[0].removeprefix("# yaml-language-server: $schema=")
            schema = json.loads((file.parent / named).read_text())
            jsonschema.Draft202012Validator(schema).validate(yaml.safe_load(file.read_text()))
        return len(files)

    return validate


@pytest.fixture
def model(tmp_path):
    """A folder with a miniature's config and no real weights."""

    def model(family="llama", **changes):
        (folder := tmp_path / "My model").mkdir()
        (folder / "config.json").write_text(json.dumps(miniature_config(family) | changes))
        (folder / "pytorch_model.bin").touch()
        return folder

    return model
