"""How each kind of server is asked for token ids and raw log-probabilities."""

import contextlib
from collections.abc import Mapping
from typing import Any

from enginegate.backends.openai.client import Client
from enginegate.backends.openai.dialects.base import MALFORMED, Dialect
from enginegate.backends.openai.dialects.generic import Generic
from enginegate.backends.openai.dialects.llamacpp import LlamaCpp
from enginegate.backends.openai.dialects.ollama import Ollama
from enginegate.backends.openai.dialects.sglang import Sglang
from enginegate.backends.openai.dialects.trtllm import Trtllm
from enginegate.backends.openai.dialects.vllm import Vllm
from enginegate.errors import InputError

DIALECTS: dict[str, type[Dialect]] = {
    "llama.cpp": LlamaCpp,
    "vllm": Vllm,
    "sglang": Sglang,
    "trtllm": Trtllm,
    "ollama": Ollama,
    "generic": Generic,
}


def recognise(client: Client, card: Mapping[str, Any]) -> type[Dialect]:
    """The dialect of the server that lists this model. Most give their own name as its owner."""
    for dialect in DIALECTS.values():
        if dialect.owner == card.get("owned_by"):
            return dialect
    if _is_ollama(client, card):
        return Ollama
    if _is_tgi(client, card):
        raise InputError(
            f"{client.url} is Text Generation Inference (TGI), which takes no token ids, so enginegate cannot judge "
            "it. Serve the model with vLLM, SGLang, trtllm-serve, llama-server or Ollama."
        )
    return Generic


def _is_ollama(client: Client, card: Mapping[str, Any]) -> bool:
    """Ollama's models all have tags. Other servers imitate its API, so its greeting decides."""
    return ":" in str(card["id"]) and client.fetch("/").text == "Ollama is running"


def _is_tgi(client: Client, card: Mapping[str, Any]) -> bool:
    """TGI names each model as its own owner."""
    if card.get("owned_by") == card["id"]:
        with contextlib.suppress(*MALFORMED):
            return str(client.fetch("/info").json()["router"]).startswith("text-generation-router")
    return False
