"""Settings that stock releases of TensorRT-LLM accept and then ignore. This imports neither torch nor TensorRT-LLM."""

from packaging.version import InvalidVersion, Version

from enginegate.contract import Gap

_FIXED_IN = Version("1.3.0rc24")
"""The first release that was cut after both fixes were merged."""


def known_gaps(version: str) -> dict[Gap, str]:
    """A sentence on each gap of this release's PyTorch runtime. Nothing is known of a version that cannot be read."""
    try:
        release = Version(version)
    except InvalidVersion:
        return {}
    if release >= _FIXED_IN:
        return {}
    sampler = f"This is a known gap of TensorRT-LLM {version}: the default sampler of its PyTorch runtime"
    return {
        "penalties": (
            f"{sampler} accepts repetition, presence and frequency penalties and ignores them. "
            f"Upstream's fix is NVIDIA/TensorRT-LLM#16485, which {_FIXED_IN} and later have."
        ),
        "seeds": (
            f"{sampler} ignores each request's seed. "
            f"Upstream's fix is NVIDIA/TensorRT-LLM#17172, which {_FIXED_IN} and later have."
        ),
    }
