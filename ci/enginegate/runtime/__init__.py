"""For suites: checks of how an engine behaves as a service. Each takes `engine` and returns a verdict."""

from enginegate.runtime.failures import background_error, bad_request, no_leaks, shutdown, worker_error
from enginegate.runtime.generation import (
    async_and_streaming,
    guided_decoding,
    iteration_statistics,
    logits,
    logits_processor,
    more_adapters_than_slots,
    one_adapter,
    prompt_tuning,
    several_adapters,
)
from enginegate.runtime.layout import automatic_tp, embedding_splits, load_paths, outer_launch

__all__ = [
    "async_and_streaming",
    "automatic_tp",
    "background_error",
    "bad_request",
    "embedding_splits",
    "guided_decoding",
    "iteration_statistics",
    "load_paths",
    "logits",
    "logits_processor",
    "more_adapters_than_slots",
    "no_leaks",
    "one_adapter",
    "outer_launch",
    "prompt_tuning",
    "several_adapters",
    "shutdown",
    "worker_error",
]
