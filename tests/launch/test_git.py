import os

import pytest

from enginegate.launch.git import GitFailed, git


@pytest.fixture
def checkout(tmp_path, program):
    program("git")
    git(tmp_path, "init", "--quiet")
    return tmp_path


@pytest.fixture
def fake_git(tmp_path, monkeypatch):
    """Takes the text of a shell script, which stands first on PATH as git."""

    def fake_git(script):
        (tmp_path / "git").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "git").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=":")

    return fake_git


def test_the_output_keeps_every_byte(checkout):
    content = b" caf\xc3\xa9 \xff\r\n\n"
    (checkout / "file").write_bytes(content)
    blob = git(checkout, "hash-object", "-w", "--no-filters", "file").strip()
    assert os.fsencode(git(checkout, "cat-file", "blob", blob)) == content


def test_a_refusal_gives_gits_reason(checkout):
    with pytest.raises(GitFailed, match=r"failed: .*nonesuch"):
        git(checkout, "cat-file", "blob", "nonesuch")


def test_a_missing_git_fails_in_the_same_way(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(GitFailed, match="could not start"):
        git(tmp_path, "status")


def test_a_git_that_hangs_is_given_up(tmp_path, fake_git):
    fake_git("exec sleep 5")
    with pytest.raises(GitFailed, match=r"took more than 0\.1 s"):
        git(tmp_path, "status", timeout=0.1)


def test_git_takes_no_optional_lock(tmp_path, fake_git):
    fake_git('echo "$1"')
    assert git(tmp_path, "status") == "--no-optional-locks\n"
