"""A real llama-server."""

import contextlib
import json

import psutil
import pytest

from enginegate.backends.openai.client import Client
from enginegate.backends.openai.key import ApiKey
from enginegate.backends.openai.port import reserved_port
from enginegate.backends.openai.process import ServerProcess
from enginegate.drill import gguf_files
from enginegate.errors import InputError
from enginegate.models.sources import locate
from enginegate.plan.schema import Model

pytestmark = pytest.mark.integration
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEY = "a-key-that-must-stay-unwritten"


@pytest.fixture(scope="module")
def smollm2_server(program, tmp_path_factory):
    server, folder = program("llama-server"), tmp_path_factory.mktemp("gguf")
    # conda-forge's build has no F16 instructions, so this is several times quicker. Its KV cache is still F16.
    gguf_files.write(locate(Model(source=SMOLLM2)), "F32", folder)

    @contextlib.contextmanager
    def serving(*flags):
        key = ApiKey("OPENAI_API_KEY")
        with reserved_port() as port, contextlib.closing(Client(f"http://127.0.0.1:{port}", key)) as client:
            where = ["--host", "127.0.0.1", "--port", str(port), "--ctx-size", "2048", "--threads", "1"]
            process = ServerProcess([server, "--model", str(folder / gguf_files.FILE), *where, *flags], key)
            try:
                process.wait_until_healthy(client, "/health", 300)
                yield client.url
            finally:
                process.stop()

    return serving


def check(command, url, *flags):
    return command(
        "check", SMOLLM2, "--backend", "openai", "--url", url, "--dtype", "float16", "--tier", "smoke", *flags
    )


def test_a_healthy_server_passes(smollm2_server, command, load):
    with smollm2_server() as url:
        done = check(command, url)
        with pytest.raises(InputError, match="which is not tiny: its hidden size is 576, not 256"):
            load(url=url)
    assert done.returncode == 0, done.stdout
    assert done.summary["counts"]["passed"] == done.summary["counts"]["tests"] >= 9


def test_a_wrong_rope_base_fails(smollm2_server, command):
    with smollm2_server("--rope-freq-base", "50000") as url:
        done = check(command, url, "-k", "ragged_batch")
    assert done.returncode == 1, done.stdout
    assert "slices are over their limits" in done.stdout


def test_a_suite_starts_a_server_with_a_key_and_stops_it(program, llama, suites, command, tmp_path, monkeypatch):
    gguf_files.write(llama, "F16", tmp_path)
    file = str(tmp_path / gguf_files.FILE)
    start = [program("llama-server"), "--model", file, "--host", "{host}", "--port", "{port}"]
    suite = {
        "server": {"command": start, "key_variable": "LLAMA_API_KEY"},
        "smoke": [{"model": "tiny", "dtype": "float16"}],
    }
    tests = """
        from enginegate.gates import probes

        def test_ragged(engine, reference):
            reference.judge(engine.run(probes.ragged_batch())).require()
    """
    monkeypatch.setenv("LLAMA_API_KEY", KEY)
    done = command("run", "--backend", "openai", "--suites", suites(json.dumps(suite), tests))
    assert done.returncode == 0, done.stdout + done.stderr
    written = "".join(path.read_text() for path in (tmp_path / "reports").rglob("*") if path.is_file())
    assert "server is listening" in written and KEY not in written
    assert not [process for process in psutil.process_iter(["cmdline"]) if file in (process.info["cmdline"] or ())]
