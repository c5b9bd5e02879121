"""The parts of a new repository's README that depend on its suites, its backend and its CI platforms."""

from collections.abc import Sequence

from enginegate.backends.trtllm.spec import RELEASES
from enginegate.tools.init.fitting import PERF, Fitting

_COMMAND_WIDTH = 30


def trtllm_variable(fitting: Fitting) -> str:
    """With this, make installs the TensorRT-LLM that the suites are for."""
    return f"ENGINEGATE_TRTLLM={RELEASES[fitting.line]}"


def commands(fitting: Fitting) -> str:
    """The make targets, each with what it does."""
    first = next(iter(fitting.suites))
    but_perf = f" but {PERF}" if fitting.suites.get(PERF, {}).get("only_when_named") else ""
    rows = {
        "make smoke": f"every suite{but_perf}, then one report of them all",
        f"make {first}": f"one suite of: {' '.join(fitting.suites)}",
        'make smoke ARGS="--tier pr"': "the next tier, which is more thorough",
        "make lint test": "the suites' own files, with no model",
    }
    if not fitting.server:
        rows["make docker-smoke"] = "in an image, with docker or podman"
    return "\n".join(f"{command:{_COMMAND_WIDTH}} # {meaning}" for command, meaning in rows.items())


def backend(fitting: Fitting) -> str:
    """Which engine the targets run."""
    variable = trtllm_variable(fitting)
    if fitting.only_backend is None:
        return (
            "They use the `torch` backend, on a GPU if there is one. "
            f"For TensorRT-LLM, use the image or set `{variable}`."
        )
    name = fitting.only_backend.name
    lines = [f"The `Makefile` chooses the `{name}` backend. To `enginegate run` and `plan`, give `--backend {name}`."]
    if name == "trtllm":
        lines.append(f"It needs a GPU. Use the image, or set `{variable}` to have TensorRT-LLM installed.")
        lines.append("With that variable, the environments that are named below are in `.nox/trtllm`.")
    if fitting.server:
        lines.append("The server must be running at the `url` in `suites/*/suite.yaml`, with no other traffic.")
        lines.append(f"If it takes a key, set `{fitting.server.key_variable}`.")
    return "\n".join(lines)


def runners_row(platforms: Sequence[str]) -> str:
    """The table's row for CI, if there are pipelines."""
    if not platforms:
        return ""
    again = " and ".join(f"`enginegate ci {platform}`" for platform in platforms)
    return f"| CI runners | `suites/ci.yaml`; after any change of runners or cases, run {again} |\n"
