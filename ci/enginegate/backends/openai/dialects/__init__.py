"""How each kind of server is asked for token ids and raw log-probabilities."""

from enginegate.backends.openai.dialects.base import Dialect
from enginegate.backends.openai.dialects.generic import Generic
from enginegate.backends.openai.dialects.llamacpp import LlamaCpp
from enginegate.backends.openai.dialects.sglang import Sglang
from enginegate.backends.openai.dialects.trtllm import Trtllm
from enginegate.backends.openai.dialects.vllm import Vllm

DIALECTS: dict[str, type[Dialect]] = {
    "llama.cpp": LlamaCpp,
    "vllm": Vllm,
    "sglang": Sglang,
    "trtllm": Trtllm,
    "generic": Generic,
}
