"""A server that sheds load or cuts connections is asked again, within bounds, and never gets the blame."""

import email.utils
import subprocess
import time

import pytest

from enginegate.backends.openai import pacing
from enginegate.backends.timing import Burst, time_burst
from enginegate.contract import Request
from enginegate.errors import InputError, ServerBusy, SetupError
from enginegate.gates import probes

from .mocks import Refusal, Vllm
from .proxy import Proxy

BATCH = [Request((1, 9, 20 + n), 2) for n in range(9)]


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(pacing, "PAUSES", (0.01,) * len(pacing.PAUSES))


@pytest.fixture
def behind(serve, load, llama):
    """A proxy in front of a healthy mock, and an engine that has been loaded through it."""

    def behind(mock=Vllm, **server):
        proxy = serve(Proxy, serve(mock, llama).url)
        engine = load(url=proxy.url, **server)
        proxy.completions = 0
        return proxy, engine

    return behind


def tokens(completions):
    return [done.outputs[0].tokens for done in completions]


@pytest.mark.parametrize("mishap", [429, 502, 503, 529, "drop", "cut", "cut unannounced"])
def test_one_mishap_costs_one_visible_retry(mishap, behind):
    proxy, engine = behind()
    proxy.rule = lambda path, number: mishap if number == 1 else None
    assert tokens(engine.generate(BATCH[:1])) == tokens(engine.generate(BATCH[:1]))
    (retry,) = engine.take_retries()
    assert retry.endswith("(1 sent again)") and proxy.completions == 3
    assert engine.take_retries() == []


def test_fewer_go_at_once_until_they_fit(behind):
    proxy, engine = behind()
    expected = tokens(engine.generate(BATCH))
    proxy.room = 2
    done = engine.generate(BATCH)
    assert tokens(done) == expected and done[0].at_once < len(BATCH)
    proxy.room = None
    assert engine.generate(BATCH)[0].at_once is None


def test_the_concurrency_is_never_exceeded(behind):
    proxy, engine = behind(concurrency=2)
    assert {done.at_once for done in engine.generate(BATCH)} == {2}
    assert proxy.most_running <= 2 and engine.take_retries() == []


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_waited_for(as_date, behind):
    proxy, engine = behind()
    until = int(time.time()) + 2 if as_date else time.time() + 0.3
    header = email.utils.formatdate(until, usegmt=True) if as_date else "0.3"
    proxy.rule = lambda path, number: (429, {"Retry-After": header}) if number == 1 else None
    engine.generate(BATCH[:1])
    assert time.time() >= until


def test_patience_ends_with_no_verdict(behind):
    proxy, engine = behind()
    proxy.rule = lambda path, number: 503
    with pytest.raises(ServerBusy, match=r"HTTP 503, still after 8 more tries.*--concurrency") as raised:
        engine.generate(BATCH)
    assert raised.value.exit_code == 3 and proxy.completions < 3 * len(BATCH)


def test_a_very_long_retry_after_is_not_waited_for(behind):
    proxy, engine = behind()
    proxy.rule = lambda path, number: (429, {"Retry-After": 3600})
    with pytest.raises(ServerBusy, match="a wait of 3600 s"):
        engine.generate(BATCH[:1])
    assert proxy.completions == 1


@pytest.mark.parametrize("status", [400, 500, 200])
def test_a_wrong_answer_is_never_sent_again(status, behind):
    class Wrong(Vllm):
        def v1_completions(self, body):
            if body["max_tokens"] == 2:
                raise Refusal(status, "planted")
            return super().v1_completions(body)

    proxy, engine = behind(Wrong)
    assert engine.generate(BATCH[:1])[0].error
    assert proxy.completions == 1 and engine.take_retries() == []


def test_time_spent_on_retries_is_not_the_engines(behind):
    proxy, engine = behind()
    proxy.rule = lambda path, number: 429 if number == 1 else None
    with pytest.raises(SetupError, match="cannot be timed"):
        time_burst(engine, Burst(tuple(BATCH[:1])))
    assert time_burst(engine, Burst(tuple(BATCH[:1]))).problem is None


def test_a_private_certificate_is_trusted_on_loopback_too(serve, load, llama, program, tmp_path, monkeypatch):
    files = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([program("openssl"), *request.split(), "-out", files[0], "-keyout", files[1]], check=True)
    url = serve(Proxy, serve(Vllm, llama).url, certificate=files).url
    with pytest.raises(SetupError, match="CERTIFICATE_VERIFY_FAILED"):
        load(url=url)
    monkeypatch.setenv("SSL_CERT_FILE", str(files[0]))
    assert load(url=url).generate(BATCH[:1])[0].outputs
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "missing.pem"))
    with pytest.raises(InputError, match="SSL_CERT_FILE names no readable file"):
        load(url=url)


@pytest.mark.integration
def test_a_batch_that_was_held_back_is_listed_as_not_reached(serve, llama, judged):
    outcome, found = judged(llama, serve(Vllm, llama), probes.large_batch, concurrency=3)
    assert outcome == "passed" and "17 requests at once (held to 3)" in found["not reached"].summary


@pytest.mark.integration
def test_check_exits_3_and_leaves_a_busy_server_alone(serve, llama, command):
    proxy = serve(
        Proxy, serve(Vllm, llama).url, lambda path, number: (429, {"Retry-After": 900}) if number > 20 else None
    )
    done = command("check", llama, "--backend", "openai", "--url", proxy.url, "--concurrency", 1, "--tier", "smoke")
    first, *later = (case["message"] for case in done.summary["cases"] if case["outcome"] != "passed")
    assert (done.returncode, done.summary["counts"]["failed"], proxy.completions) == (3, 0, 21)
    assert "shed load with HTTP 429" in first and all(message.startswith("not run") for message in later)
    assert "--concurrency 1" in done.summary["cases"][-1]["repeat"]
