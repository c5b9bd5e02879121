"""The commands that start real servers on loopback, for the drill and for enginegate's own tests."""

from pathlib import Path

from enginegate.plan.server import Server
from enginegate.plan.settings import Settings

_VLLM_ENVIRONMENT = (
    # Without these two, vLLM opens a socket to a public address to learn its own, and listens on that interface.
    "VLLM_HOST_IP={host}",
    "GLOO_SOCKET_IFNAME=lo",
    # Its CPU build would otherwise take most of the memory, and pin its threads to cores that others use.
    "VLLM_CPU_KVCACHE_SPACE=1",
    "VLLM_CPU_OMP_THREADS_BIND=nobind",
    # It imports torch in three processes, which takes several times as long with no bytecode.
    "PYTHONDONTWRITEBYTECODE=",
)


def vllm_command(model: str, *flags: str) -> tuple[str, ...]:
    """The command that serves the model with vLLM, with the placeholders of a suite's `command`."""
    where = ("--host", "{host}", "--port", "{port}")
    return ("env", *_VLLM_ENVIRONMENT, "vllm", "serve", model, *where, "--enforce-eager", *flags)


def vllm_server(settings: Settings, model: str = "{model}") -> Server:
    """vLLM with these settings, serving a case's model or another folder under its name."""
    flags = ["--dtype", "{dtype}", "--served-model-name", "{name}", "--max-num-seqs", "{max_batch_size}"]
    if settings.prefill_chunk:
        flags += ["--enable-chunked-prefill", "--max-num-batched-tokens", "{prefill_chunk}"]
    flags.append("--enable-prefix-caching" if settings.block_reuse else "--no-enable-prefix-caching")
    return Server(command=vllm_command(model, *flags))


def llama_server(file: Path, name: str, settings: Settings) -> Server:
    """llama.cpp's server, serving a GGUF file under this name."""
    command = ["llama-server", "--host", "{host}", "--port", "{port}", "--ctx-size", "2048"]
    command += ["--model", str(file), "--alias", name]
    if settings.prefill_chunk:
        command += ["--batch-size", "{prefill_chunk}", "--ubatch-size", "{prefill_chunk}"]
    if not settings.block_reuse:
        command.append("--no-cache-prompt")
    return Server(command=tuple(command))
