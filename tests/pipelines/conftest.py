import os
import subprocess
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

FILES = {
    ".gitignore": "/reports/\n/.nox/\n/.gitlab-ci-local/\n__pycache__/\n.*_cache/\n",
    "README.md": "Checks.\n",
    "suites/models.yaml": "models: {tiny: {miniature: llama}, moe: {miniature: mixtral}}\n",
    "suites/demo/suite.yaml": "smoke: [{model: tiny}, {model: moe}]\n",
    "suites/demo/test_demo.py": "def test_ranks(settings):\n    assert settings.ranks == 1\n",
}


@dataclass
class Repository:
    root: Path

    def write(self, files):
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(textwrap.dedent(text))

    def git(self, *arguments):
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        environment = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull}
        command = ["git", *identity, *map(str, arguments)]
        return subprocess.check_output(command, cwd=self.root, env=environment, text=True).strip()

    def commit(self, files):
        self.write(files)
        self.git("add", "--all")
        self.git("commit", "--quiet", "--message=change")
        return self.git("rev-parse", "HEAD")


@pytest.fixture
def repository(tmp_path, program):
    """One commit on `main`, with a suite of two cases whose test loads no model. `cli` runs at its top."""
    program("git")
    repository = Repository(tmp_path)
    repository.git("init", "--quiet", "--initial-branch=main")
    repository.commit(FILES)
    return repository
