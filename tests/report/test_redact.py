import base64
import difflib
import json
import textwrap
from dataclasses import replace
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


TOKEN = "hf_Qm7ZxT2bLw9RkVd4NcY8sHjE3uPa6GfB5oXi"
PHRASE = "correct-horse-battery-staple-again"


def shows_a_part(secret, text):
    letters, shown = ("".join(filter(str.isalnum, one)) for one in (secret, text))
    return any(letters[start : start + 8] in shown for start in range(len(letters) - 7))


@pytest.mark.parametrize("secret", [TOKEN, PHRASE])
@pytest.mark.parametrize(
    "mangle",
    [
        lambda text: f"assert '{text[:12]}...{text[-13:]}' == ''",
        lambda text: f"é {text[:20]}",
        lambda text: "\nE     ".join(textwrap.wrap(text, 5)),
        lambda text: repr("\n".join(textwrap.wrap(text, 7))),
        lambda text: "\x1b[0m".join(textwrap.wrap(text, 6)),
        lambda text: str(list(text)),
        lambda text: "\n".join(difflib.ndiff([text[:-1]], [f"{text[:17]}!{text[18:]}"])),
    ],
    ids=["pytest", "cut", "wrapped", "escaped", "coloured", "split", "diff"],
)
def test_no_part_of_a_secret_is_left_in_a_text_a_fact_or_a_log(monkeypatch, tmp_path, secret, mangle):
    monkeypatch.setenv("HF_TOKEN", secret)
    text = mangle(secret)
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/a.log").write_text(text)
    write_report([replace(problem("s", "t", text), facts={"retries": [text]})], tmp_path)
    (case,) = json.loads((tmp_path / "summary.json").read_text())["cases"]
    assert MASK in case["message"] and case["retries"] == [redact(text)] != [text]
    log = (tmp_path / "logs/a.log").read_text()
    assert "*" in log and not shows_a_part(secret, case["message"] + log)


def test_a_secret_inside_a_longer_base64_text_is_found(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    for user in ("a:", "ab:", "abc:"):
        assert len(redact(base64.b64encode(f"{user}{TOKEN}!".encode()).decode())) < 25


def test_the_common_words_of_a_secret_stay_in_other_texts(monkeypatch):
    monkeypatch.setenv("A_TOKEN", "enginegate-float16-12345678-8f3a9c")
    monkeypatch.setenv("AUTH_URL", "http://localhost:8000/auth/Zq81mPw0Lx72Ka")
    text = "enginegate check --dtype float16 --url http://localhost:8000 took 0.12345678 s"
    assert redact(f"{text} Zq81mPw0Lx") == f"{text} {MASK}"


def test_a_cache_key_that_shares_words_with_an_id_leaves_the_id_whole(monkeypatch):
    monkeypatch.setenv("CACHE_KEY", "linux-single_gpu-m-float-v1-Zq81mPw0Lx72Ka")
    assert redact("single_gpu-m-float16, Zq81mPw0Lx") == f"single_gpu-m-float16, {MASK}"


def test_pytests_own_shortening_leaves_nothing_in_the_journal_the_report_or_the_terminal(
    monkeypatch, command, suites, tmp_path
):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    tests = "import os\ndef test_it(case):\n    token = os.environ['HF_TOKEN']\n    assert token == token[:-2] + '!'"
    done = command("run", "--suites", suites("smoke: [{model: tiny}]", tests))
    written = [file.read_text() for file in Path(tmp_path, "reports").rglob("*") if file.is_file()]
    assert done.returncode == 1 and MASK in done.stdout
    assert not shows_a_part(TOKEN, "".join([*written, done.stdout, done.stderr]))
