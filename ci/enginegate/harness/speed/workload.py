"""What the speed gate sends in one round, and the figures that it takes from the timings."""

from collections.abc import Mapping
from statistics import geometric_mean
from typing import Annotated

import numpy as np
from pydantic import Field

from enginegate.backends.timing import Burst, Loop, Timing
from enginegate.contract import Request
from enginegate.plan.records import Record
from enginegate.plan.schema import Tier
from enginegate.plan.settings import Count, Positive

ENGINE, BASELINE = "engine", "baseline"
Round = dict[str, dict[str, float]]
"""Each side's figures."""
MEMORY = "peak GPU memory"
_LEAST_MS = 1e-6


class Workload(Record):
    prompt_tokens: Positive = 128
    output_tokens: Annotated[Positive, Field(ge=2)] = 32
    batch: Positive = 8
    clients: Count = 4
    """0 leaves out the concurrent load."""
    requests: Positive = 8
    """How many the clients send between them."""

    def fresh(self, count: int, tokens: int, vocab: int, beams: int) -> tuple[Request, ...]:
        """Unseeded, because a server's prefix cache outlives a run."""
        # Special and padding tokens lie at the ends of a vocabulary.
        prompts = np.random.default_rng().integers(vocab // 4, vocab * 3 // 4, (count, self.prompt_tokens))
        return tuple(Request(tuple(prompt), tokens, beams=beams) for prompt in prompts.tolist())

    def bursts(self, vocab: int, beams: int, loop: Loop | None) -> dict[str, Burst]:
        lengths, sent = {"first": 1, "all": self.output_tokens}, max(self.requests, self.clients)
        # The first only wakes the engine and fills the processor's caches.
        bursts = {"wake": Burst(self.fresh(1, 1, vocab, beams))}
        for name, tokens in lengths.items():
            bursts[f"batch {name}"] = Burst(self.fresh(self.batch, tokens, vocab, beams))
        for name, tokens in lengths.items():
            if loop and self.clients:
                bursts[f"load {name}"] = Burst(self.fresh(sent, tokens, vocab, beams), self.clients, loop)
        return bursts

    def figures(self, timings: Mapping[str, Timing]) -> dict[str, float]:
        """Few engines can stream with true timing, so the first token's time is that of a request for one token."""
        figures = {}
        for mode, count in (("batch", self.batch), ("load", max(self.requests, self.clients))):
            if f"{mode} all" in timings:
                first, whole = timings[f"{mode} first"], timings[f"{mode} all"]
                per_token = 1e3 * (whole.latency - first.latency) / (self.output_tokens - 1)
                figures[f"{mode} time to first token"] = 1e3 * first.latency
                figures[f"{mode} time per output token"] = max(per_token, _LEAST_MS)  # a stall can make it negative
                figures[f"{mode} throughput"] = count * self.output_tokens / whole.seconds
        # A loss that touches everything shows here first.
        latencies = [timing.latency for name, timing in timings.items() if name != "wake"]
        return figures | {"overall latency": 1e3 * geometric_mean(latencies)}

    def __str__(self) -> str:
        load = f", {self.clients} clients" * bool(self.clients)
        return f"{self.prompt_tokens} tokens in and {self.output_tokens} out, batch {self.batch}{load}"


WORKLOADS: Mapping[Tier, Workload] = {
    "smoke": Workload(prompt_tokens=64, output_tokens=6, batch=2, clients=2, requests=3),
    "pr": Workload(),
    "nightly": Workload(prompt_tokens=512, output_tokens=128, batch=16, clients=16, requests=32),
}


def unit_of(metric: str) -> str:
    return "GB" if metric == MEMORY else "tokens/s" if metric.endswith("throughput") else "ms"


def sign_of(metric: str) -> int:
    """1 where more is worse."""
    return -1 if metric.endswith("throughput") else 1
