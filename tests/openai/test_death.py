"""A server that dies is one failure, whose requests are saved, replayed and shrunk."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from enginegate.backends.openai import pacing
from enginegate.contract import Request
from enginegate.errors import EngineDied

from .mocks import Refusal, Vllm
from .proxy import Proxy

BATCH = [Request((1, 9), 2), Request((1, 9), 7)]
TESTS = """
    from enginegate.contract import Request

    def test_first(engine):
        engine.generate([Request((1, 9), n) for n in range(1, 7)])

    def test_second(engine):
        engine.generate([Request((1, 9), 1)])
"""
# Speaks just enough of vLLM's dialect, with no model. It exits when it holds requests for 2 and for 5 tokens at once.
FRAGILE = """
import json, os, sys, time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

held = []

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply({"data": [{"id": "served", "owned_by": "vllm"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        count = body.get("max_tokens", 0)
        held.append(count)
        time.sleep(0.5 if count > 1 else 0)
        if 2 in held and 5 in held:
            print("IndexError: planted", "RuntimeError: only a consequence", sep="\\n", flush=True)
            os._exit(1)
        held.remove(count)
        self.reply({"choices": [{"finish_reason": "length", "token_ids": [7] * count, "text": ""}]})

    def reply(self, answer):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

ThreadingHTTPServer.request_queue_size = 64
ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


class Crashing(Vllm):
    def v1_completions(self, body):
        if body["max_tokens"] == 7:
            self.die()
            raise ConnectionAbortedError
        return super().v1_completions(body)

    def handle_error(self, *_):
        pass


class EngineOnlyDies(Vllm):
    """As vLLM does: what was in flight gets HTTP 500, and the health route turns bad."""

    dead = False

    def v1_completions(self, body):
        self.dead |= body["max_tokens"] == 7
        if self.dead:
            raise Refusal(500, "EngineCore encountered an issue")
        return super().v1_completions(body)

    def health(self, _):
        if self.dead:
            raise Refusal(503, "")
        return ""


@pytest.mark.parametrize(
    ("kind", "proxied", "sign"),
    [
        (Crashing, False, "nothing listens at"),
        (EngineOnlyDies, False, "EngineCore encountered an issue"),
        (EngineOnlyDies, True, "EngineCore encountered an issue"),
    ],
)
def test_a_death_is_told_from_a_refusal(kind, proxied, sign, serve, load, llama, monkeypatch):
    monkeypatch.setattr(pacing, "PAUSES", (0.01,) * len(pacing.PAUSES))
    url = serve(kind, llama).url
    engine = load(url=serve(Proxy, url).url if proxied else url)
    with pytest.raises(EngineDied, match=f"^the server died: .*{sign}") as raised:
        engine.generate(BATCH)
    assert list(raised.value.requests) == BATCH


@pytest.fixture
def fragile(suites, tmp_path):
    (tmp_path / "fragile.py").write_text(FRAGILE)
    start = [sys.executable, str(tmp_path / "fragile.py"), "{port}"]
    return suites(json.dumps({"server": {"command": start}, "smoke": [{"model": "tiny"}]}), TESTS)


@pytest.mark.integration
def test_the_saved_requests_are_shrunk_to_those_that_kill(fragile, command):
    done = command("run", "--backend", "openai", "--suites", fragile)
    died, later = done.summary["cases"]
    assert (done.returncode, died["outcome"], later["outcome"]) == (1, "failed", "errored")
    assert died["message"].startswith("the server died of IndexError: planted\n")
    assert "The 6 requests in flight are saved" in died["message"]
    assert later["message"] == "not run: in an earlier check, the server died of IndexError: planted"

    shrunk = command("repro", "reports", died["case"], "--minimize")
    assert shrunk.returncode == 1 and "The fewest requests that still kill it: 2 of 6." in shrunk.stdout
    assert "5: a prompt of 2 tokens, max_tokens=5" in shrunk.stdout
    smallest = shlex.split(shrunk.stdout.rpartition("Repeat with: ")[2])[1:]
    assert smallest[-1] == "--requests=2,5" and command(*smallest).returncode == 1


@pytest.mark.integration
def test_a_mended_server_survives_the_replay_and_then_the_whole_case(fragile, command, tmp_path):
    case = command("run", "--backend", "openai", "--suites", fragile).summary["cases"][0]["case"]
    Path(tmp_path / "fragile.py").write_text(FRAGILE.replace("5 in held", "False"))
    done = command("repro", "reports/junit.xml", case)
    assert done.returncode == 0 and "did not kill the engine here" in done.stdout and "2 passed" in done.stdout
