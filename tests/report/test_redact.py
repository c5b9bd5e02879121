import base64
import json
from pathlib import Path
from urllib.parse import quote

import pytest

from enginegate.report.files import write_report
from enginegate.report.redact import MASK, redact, redact_logs
from enginegate.report.results import problem
from enginegate.report.text import MAX_TEXT

SECRET = "made-up-4f9a0c1e7b2d"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, SECRET) for name in ("HF_TOKEN", "NGC_API_KEY", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "my_pat")),
        ("CI_JOB_TOKEN", f"{SECRET}\n"),
        ("HTTP_AUTHORIZATION", f"Bearer {SECRET}"),
        ("DEPLOY_KEY", f"-----BEGIN-----\n{SECRET}\n-----END-----"),
        ("DOCKER_AUTH_CONFIG", json.dumps({"auths": {"example.invalid": {"auth": SECRET}}})),
        ("PIP_INDEX_URL", f"https://user:{SECRET}@example.invalid/simple"),
        ("REPOSITORY", f"https://{SECRET}@example.invalid/a.git"),
        ("WEIGHTS", f"https://example.invalid/a?x=1&access_token={SECRET}"),
    ],
)
def test_credentials_are_found(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert redact({"said": [f"with {SECRET}.", 1]}) == {"said": [f"with {MASK}.", 1]}


@pytest.mark.parametrize("name", ["TOKENIZERS_PARALLELISM", "MAX_TOKENS", "HF_TOKEN_PATH", "SSH_AUTH_SOCK", "PWD"])
def test_other_variables_are_left_alone(monkeypatch, name):
    monkeypatch.setenv(name, "an ordinary value")
    assert redact("an ordinary value") == "an ordinary value"


def test_other_spellings_and_any_password_in_a_url(monkeypatch):
    value = "zq\"zq'/zq é"
    monkeypatch.setenv("A_SECRET", value)
    for spelling in (json.dumps(value), repr(value), quote(value, safe=""), base64.b64encode(value.encode()).decode()):
        assert redact(spelling).strip("\"'") == MASK
    assert redact("at http://me:pw@example.invalid:80/a@b") == f"at http://me:{MASK}@example.invalid:80/a@b"


def test_shortening_leaves_no_half_of_a_secret(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    write_report([problem("s", "t", SECRET * MAX_TEXT)], tmp_path)
    assert not any(SECRET[:4] in file.read_text() for file in tmp_path.glob("summary.*"))


def test_a_log_is_masked_while_its_writer_goes_on(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/empty.log").touch()
    with (tmp_path / "logs/a.log").open("ab", buffering=0) as log:
        log.write(b"\xff " + SECRET.encode())
        redact_logs(tmp_path)
        log.write(b" more")
    assert (tmp_path / "logs/a.log").read_bytes() == b"\xff " + b"*" * len(SECRET) + b" more"


def test_bad_input_does_not_echo_a_secret(monkeypatch, cli):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    assert cli("report", SECRET).stderr.startswith(f"enginegate: {MASK}: no such file")


@pytest.mark.integration
def test_a_real_run_leaves_no_secret_anywhere(monkeypatch, command, suites, tmp_path):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    tests = """
        import os, pytest

        @pytest.mark.in_worker
        @pytest.mark.parametrize("word", [os.environ["HF_TOKEN"]])
        def test_leaks(engine, word):
            os.write(2, f"the worker has {word}\\n".encode())
            print(word)
            assert not word
        """
    done = command("run", "--suites", suites("smoke: [{model: tiny}]", tests), "-k", SECRET)
    files = {file: file.read_text() for file in Path(tmp_path, "reports").rglob("*") if file.is_file()}
    assert done.returncode == 1 and MASK in done.stdout
    assert any("the worker has ****" in text for text in files.values())
    assert done.summary["runs"][0]["command"][-2:] == ["-k", MASK]
    assert [file for file, text in files.items() if SECRET in text] == []
    assert SECRET not in done.stdout + done.stderr
