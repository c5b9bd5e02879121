"""Tells from a worker's traceback whether an exception came from the engine, or from enginegate and its libraries."""

import sys
import traceback
from collections.abc import Iterator

from enginegate.errors import SetupError

_OUR_CODE = ("enginegate", "__main__")
_OUR_LIBRARIES = frozenset(
    {
        *("torch", "transformers", "tokenizers", "safetensors", "huggingface_hub", "accelerate", "peft", "modelopt"),
        *("onnx", "onnxruntime", "onnxscript", "llguidance", "gguf", "compressed_tensors", "loguru", "greenlet"),
        *("numpy", "httpx", "jinja2", "psutil", "pydantic", "yaml"),
    }
)
"""What enginegate's own code in a worker calls. The torch backend and the reference are made of these."""
_GO_BETWEENS = ("torch.utils._contextlib", "torch.amp.autocast_mode", "torch.nn.modules.module")
"""These only pass a call on, as a decorator such as `torch.inference_mode` does."""


class OurLimit(SetupError):
    """enginegate cannot do what was asked, which says nothing against the engine or the model."""

    @classmethod
    def because(cls, what: str) -> "OurLimit":
        return cls(f"this is a limit of enginegate, and no fault of the engine or the model: {what}")


def modules_passed(error: BaseException) -> frozenset[str]:
    """Every module that the error, or one that led to it, passed through."""
    return frozenset(module for link in _chain(error) for module in _modules(link))


def is_ours(error: BaseException) -> bool:
    """Whether the error rose in our code, or in one of our libraries that our code called.

    Any other code that ours called is the engine's: TensorRT-LLM, say, or a backend of another package.
    """
    for link in _chain(error):
        for module in _modules(link):
            package = module.partition(".")[0]
            if package in _OUR_CODE or package in sys.stdlib_module_names or module in _GO_BETWEENS:
                continue
            return package in _OUR_LIBRARIES
    return True


def _chain(error: BaseException) -> Iterator[BaseException]:
    seen = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        yield link
        link = link.__cause__ or link.__context__


def _modules(error: BaseException) -> list[str]:
    """From the outermost call to the innermost."""
    return [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
