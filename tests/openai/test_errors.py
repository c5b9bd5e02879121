import socket
from pathlib import Path

import pytest

from enginegate.contract import Request
from enginegate.errors import InputError, SetupError

from .mocks import Refusal, Vllm

KEY = "sk-not/a+real-key-0123456789"


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--backend", "openai"], "needs the running server's --url"),
        (["--backend", "torch", "--url", "http://127.0.0.1"], "Add --backend openai"),
        (["--backend", "openai", "--url", "127.0.0.1:8000"], "expected a URL such as"),
        (["--backend", "openai", "--url", "http://127.0.0.1:port"], "expected a URL such as"),
        (["--backend", "openai", "--url", "http://127.0.0.1", "--dialect", "vlm"], "Did you mean 'vllm'"),
        (["--backend", "openai", "--url", f"http://me:{KEY}@127.0.0.1"], "no credentials"),
        (["--backend", "openai", "--url", f"http://127.0.0.1/v1?api_key={KEY}"], "no credentials"),
        (["--backend", "openai", "--url", f"http://127.0.0.1/{KEY}/v1"], "only in OPENAI_API_KEY"),
    ],
)
def test_wrong_flags_are_refused_before_anything_is_sent_or_written(flags, advice, cli, monkeypatch, tmp_path):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    done = cli("check", tmp_path, *flags)
    assert done.returncode == 2 and advice in done.stderr
    assert KEY not in done.stdout + done.stderr and not Path("reports").exists()


def test_a_dead_server_gives_no_verdict(load):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(SetupError, match=r"did not answer.*Start the server"):
            load(url=f"http://127.0.0.1:{closed.getsockname()[1]}")


def test_the_key_comes_from_the_environment(load, serve, llama, monkeypatch):
    url = serve(Vllm, llama, key=KEY).url
    with pytest.raises(SetupError, match="Put its API key in OPENAI_API_KEY"):
        load(url=url)
    monkeypatch.setenv("OPENAI_API_KEY", "the-wrong-one")
    with pytest.raises(SetupError, match=r"HTTP 401\. Check the key in OPENAI_API_KEY\.$"):
        load(url=url)
    monkeypatch.setenv("OTHER_KEY", f"{KEY}\n")
    assert load(url=f"{url}/v1/", key_variable="OTHER_KEY").report().device == "vLLM 0.32.0 serving served"


def test_one_of_several_models_is_found_by_its_name_or_asked_for(load, serve, llama):
    assert load(url=serve(Vllm, llama, names=("other", "org/Tiny")).url).report().device.endswith("org/Tiny")
    url = serve(Vllm, llama, names=("first", "second")).url
    with pytest.raises(InputError, match=r"serves first, second\..*--served-model"):
        load(url=url)
    with pytest.raises(InputError, match="Did you mean 'second'"):
        load(url=url, served_model="secnod")
    assert load(url=url, served_model="second").report().device.endswith("second")


def test_a_server_of_another_model_is_named_as_such(load, serve, llama):
    class Other(Vllm):
        def tokenize(self, body):
            return {"tokens": [token + 2000 for token in super().tokenize(body)["tokens"]]}

    with pytest.raises(InputError, match="serves served, which is not tiny: it has another vocabulary"):
        load(url=serve(Other, llama).url)


def test_the_wrong_dialect_is_named_as_a_cause(load, serve, llama):
    with pytest.raises(SetupError, match=r"no completion in the SGLang dialect.*--dialect"):
        load(url=serve(Vllm, llama).url, dialect="sglang")


def test_a_refused_or_garbled_request_fails_alone(load, serve, llama):
    class Picky(Vllm):
        def v1_completions(self, body):
            if body["max_tokens"] == 2:
                raise Refusal(400, "too long")
            return {"choices": []} if body["max_tokens"] == 3 else super().v1_completions(body)

    refused, garbled, fine = load(url=serve(Picky, llama).url).generate([Request((1, 9), n) for n in (2, 3, 4)])
    assert "too long" in refused.error and "not in the vLLM dialect" in garbled.error
    assert len(fine.outputs[0].tokens) == 4


@pytest.mark.integration
def test_a_key_that_the_server_echoes_reaches_no_file(command, serve, llama, monkeypatch, tmp_path):
    class Echoing(Vllm):
        def v1_completions(self, body):
            if body["max_tokens"] == 1:
                return super().v1_completions(body)
            if body["max_tokens"] % 4:
                # The second lies across the point at which long answers are cut.
                raise Refusal(500, f"failed for Bearer {KEY}".ljust(355) + KEY)
            return {"choices": [{"finish_reason": "stop", "token_ids": [KEY]}]}

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    url = serve(Echoing, llama, key=KEY, names=(f"model of {KEY}",)).url
    done = command("check", llama, "--backend", "openai", "--url", url, "--tier", "smoke")
    written = [path.read_text() for path in (tmp_path / "reports").rglob("*") if path.is_file()]
    assert done.returncode == 1 and "failed for Bearer [key]" in done.stdout
    assert len(written) > 4 and KEY[:10] not in "".join([done.stdout, done.stderr, *written])
