"""What stock releases of TensorRT-LLM are known to get wrong. This imports neither torch nor TensorRT-LLM."""

from packaging.version import InvalidVersion, Version

from enginegate.contract import Gap

_FIXED_IN = Version("1.3.0rc24")
"""The first release that was cut after both fixes were merged."""
_BIASES_FIXED_BY = Version("1.3.0rc29")
"""The fault was still there after 1.3.0rc24. Which candidate first had the fix is not known, so this is the last."""


def survives_mixed_biases(version: str) -> bool:
    """Whether the PyTorch runtime's executor outlives a step in which only some requests have a logit bias."""
    try:
        return Version(version) >= _BIASES_FIXED_BY
    except InvalidVersion:
        return False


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
