"""Which TensorRT is installed, and which GPUs it runs on. Nothing here imports it."""

from typing import Literal

from enginegate.errors import SetupError
from enginegate.plan.machine import installed_version

Library = Literal["tensorrt", "tensorrt_rtx"]

RTX_SMS = (75, 80, 86, 89, 120, 121)
"""TensorRT-RTX has no kernels for Hopper, or for Blackwell's data-centre GPUs."""
INSTALL = (
    'In a checkout, run pip install ".[tensorrt]". To build engines with no GPU, run '
    'pip install ".[torch]" onnxruntime onnxscript tensorrt-rtx. See docs/tensorrt.md.'
)
_LIBRARIES: tuple[Library, ...] = ("tensorrt", "tensorrt_rtx")


def distributions() -> dict[Library, str]:
    """The package that provides each installed library. The plain name is only a pointer to a CUDA build."""
    return {
        library: library + build
        for library in _LIBRARIES
        for build in ("", "_cu12", "_cu13")
        if installed_version(library + build)
    }


def choose_library(on_gpu: bool) -> Library:
    installed = distributions()
    if not installed:
        raise SetupError(f"neither tensorrt nor tensorrt-rtx is installed. {INSTALL}")
    if on_gpu and "tensorrt" in installed:
        return "tensorrt"
    if "tensorrt_rtx" not in installed:
        raise SetupError(f"tensorrt builds engines only on a GPU, and tensorrt-rtx is not installed. {INSTALL}")
    return "tensorrt_rtx"
