"""The contract that every backend implements. Its objects live in workers, one on each rank."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path

from enginegate.contract import Completion, Iteration, Piece, RankReport, Request
from enginegate.plan.settings import Settings


class Engine(ABC):
    """Every rank gets the same calls in the same order. Rank 0's answers count, and all ranks report."""

    @abstractmethod
    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        """Run the requests together, batched as the engine sees fit. A bad request fails alone."""

    @abstractmethod
    def submit(self, request: Request) -> Future[Completion]:
        """Start a request and return at once."""

    @abstractmethod
    def stream(self, request: Request) -> Iterator[Piece]:
        """Yield a request's output as it is generated."""

    @abstractmethod
    def iterations(self) -> list[Iteration]:
        """The scheduler's steps since the last call."""

    @abstractmethod
    def report(self) -> RankReport: ...

    @abstractmethod
    def memory_bytes(self) -> int:
        """The memory that this rank's tensors take now."""

    @abstractmethod
    def save(self, out: Path) -> None:
        """Write a checkpoint with one file for each rank and its layout recorded, which `Backend.load` accepts."""

    @abstractmethod
    def close(self) -> None:
        """Release the weights and the cache."""


class Backend(ABC):
    @abstractmethod
    def build(self, source: Path, settings: Settings, device: str, calibration: Sequence[str], out: Path) -> None:
        """Turn a Hugging Face folder into all that `load` needs, the tokenizer included. Runs on one rank."""

    @abstractmethod
    def load(self, folder: Path, settings: Settings, device: str, weights_only: bool) -> Engine:
        """Load a built engine. With `weights_only`, activations and the KV cache are not quantized."""
