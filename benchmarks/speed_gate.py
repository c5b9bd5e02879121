"""How often the speed gate calls a planted 5% slowdown, and an unchanged engine, slower. Offline, on random weights.

Every run loads its engines anew and goes through the code of the `speed` fixture, with the smoke tier's workload.
A miniature leaves a GPU waiting for Python, so its timings are as noisy as the host. One very wide layer keeps it busy
at every token: `--hidden 16384 --layers 1`, which takes 16 GB of disk and twice that of the GPU.
"""

import argparse
import json
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from large_model import make_model

from enginegate.artifacts.miniatures import miniature_config
from enginegate.artifacts.sources import shape_of
from enginegate.artifacts.store import Store
from enginegate.backends.torch.spec import TORCH
from enginegate.harness.context import CaseContext
from enginegate.harness.session import Session
from enginegate.harness.speed.baselines import Baselines
from enginegate.harness.speed.gate import Speed
from enginegate.harness.speed.workload import WORKLOADS
from enginegate.plan.case import Case
from enginegate.plan.schema import Model
from enginegate.plan.settings import Settings
from enginegate.tools.drill.trial import altered

MODES = ("interleaved", "stored")
ENGINES = {"planted": altered(TORCH, "enginegate.tools.drill.faults.speed:five_percent_slower"), "unchanged": TORCH}
WORDS = ("slower", "same", "faster", "cannot tell")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20, help="of each engine in each mode (default: 20)")
    parser.add_argument("--mode", choices=MODES, help="default: both")
    parser.add_argument("--history", type=int, default=10, help="runs in the stored baseline (default: 10)")
    parser.add_argument("--budget", type=float, default=3, help="seconds of rounds for each engine (default: 3)")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no run after this long")
    parser.add_argument("--fresh-workers", action="store_true", help="a new process for each run, as the fixture has")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--hidden", type=int, help="the model's width, a multiple of 256 (default: the miniature)")
    parser.add_argument("--layers", type=int, default=4, help="with --hidden (default: 4)")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the models of --hidden for the next call")
    parser.add_argument("--prompt-tokens", type=int, default=WORKLOADS["smoke"].prompt_tokens)
    parser.add_argument("--json", type=Path, help="save every round of every run, as they end")
    return parser.parse_args()


def llama(hidden: int | None, layers: int, dtype: str, models: Path) -> Model:
    if not hidden:
        return Model(miniature="llama")
    heads = {"num_attention_heads": hidden // 64, "num_key_value_heads": hidden // 256}
    sizes = {"hidden_size": hidden, "intermediate_size": 4 * hidden, "max_position_embeddings": 8192}
    folder = models.resolve() / f"llama-{hidden}x{layers}-{dtype}"
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        make_model(miniature_config("llama") | heads | sizes | {"num_hidden_layers": layers}, partial, dtype)
        partial.rename(folder)
    return Model(source=str(folder))


class Trials:
    """Takes measurements on one session, and keeps the verdict of each."""

    def __init__(self, session: Session, suites: Path, arguments: argparse.Namespace) -> None:
        model = llama(arguments.hidden, arguments.layers, arguments.dtype, arguments.keep or suites)
        settings = Settings(dtype=arguments.dtype)
        self._workload = WORKLOADS["smoke"].model_copy(update={"prompt_tokens": arguments.prompt_tokens})
        self._case = Case(id="mini", suite="", model_name="mini", model=model, shape=shape_of(model), settings=settings)
        self._session = session
        self._suites = suites
        self._arguments = arguments
        self.started = time.monotonic()
        self.runs = []

    def run(self, mode: str, engine: str) -> None:
        started = time.monotonic()
        budget = self._arguments.budget
        if started - self.started > self._arguments.seconds:
            return
        self._session.backend = TORCH
        speed = Speed(CaseContext(self._session, self._case), self._suites, warm=not self._arguments.fresh_workers)
        plain = speed.side()
        self._session.backend = ENGINES[engine]
        if mode == "interleaved":
            speed.interleave(speed.side(), plain, "the plain engine", self._workload, seconds=2 * budget)
        else:
            seconds = {"first": 0, "history": budget / 2}.get(mode, budget)
            speed.against_stored(workload=self._workload, seconds=seconds)
        (measured,) = speed.measurements
        seconds = time.monotonic() - started
        record = {"mode": mode, "engine": engine, "seconds": round(seconds, 2), "rounds": speed.rounds}
        self.runs.append(record | {"measurement": measured})
        worst = max(measured.comparisons.items(), key=lambda item: item[1].low, default=None)
        detail = f"{worst[0]} {worst[1]}" if worst else measured.disturbed
        verdict = measured.verdict if mode in MODES else ""
        print(f"{mode:11} {engine:9} {verdict:11} {measured.rounds:3} rounds {seconds:5.1f} s  {detail}", flush=True)
        if self._arguments.json:
            text = json.dumps({"version": 1, "runs": self.runs}, default=lambda m: m.model_dump(exclude={"history"}))
            self._arguments.json.write_text(text)

    def measured(self, mode: str, engine: str) -> list:
        return [run["measurement"] for run in self.runs if (run["mode"], run["engine"]) == (mode, engine)]


def main(arguments: argparse.Namespace, scratch: Path) -> bool:
    modes = [arguments.mode] if arguments.mode else MODES
    if arguments.json:
        arguments.json.parent.mkdir(parents=True, exist_ok=True)
    with Session(backend=TORCH, logs=scratch / "logs", store=Store(scratch / "store")) as session:
        trials = Trials(session, scratch, arguments)
        trials.run("first", "unchanged")  # it pays for the imports and the kernels that load on first use
        if "stored" in modes:
            for _ in range(arguments.history):
                trials.run("history", "unchanged")
            Baselines().accept(trials.measured("history", "unchanged")).write(scratch)
        # In turn, so that --seconds cuts every count alike.
        for _ in range(arguments.runs):
            for mode in modes:
                for engine in ENGINES:
                    trials.run(mode, engine)
    if trials.runs:
        key = trials.runs[0]["measurement"].key
        print(f"\n{key.hardware()}; {key.workload}; {time.monotonic() - trials.started:.0f} s")
    met = True
    for mode in modes:
        for engine in ENGINES:
            counts = Counter(measured.verdict for measured in trials.measured(mode, engine))
            print(f"{mode:11} {engine:9} " + ", ".join(f"{counts[word]} {word}" for word in WORDS))
            held = counts["slower"] >= 0.95 * arguments.runs if engine == "planted" else not counts["slower"]
            met &= held and counts.total() == arguments.runs
    return met


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(not main(parse_arguments(), Path(temporary)))
