"""The reference on a GPU that is full, and under a cap of a quarter of the model's size. Needs a GPU to itself."""

import sys
import tempfile
import time
from pathlib import Path

from enginegate.artifacts.miniatures import miniature_config
from enginegate.artifacts.sources import shape_of
from enginegate.artifacts.store import Store
from enginegate.backends.torch.spec import TORCH
from enginegate.gates import probes
from enginegate.harness.context import CaseContext
from enginegate.harness.engine import EngineHandle
from enginegate.harness.reference import ReferenceHandle
from enginegate.harness.remote import reference_worker
from enginegate.harness.session import Session
from enginegate.modeling.synthetic import make_miniature
from enginegate.plan.case import Case
from enginegate.plan.schema import Model
from enginegate.plan.settings import Settings

SIZE = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 16, "num_attention_heads": 32}
FILL = "import torch; torch.filler = torch.empty(torch.cuda.mem_get_info()[0] - 2**26, dtype=torch.uint8, device=0)"


def open_case(model: Model, scratch: Path, cap_gb: float | None = None) -> CaseContext:
    session = Session(
        backend=TORCH, logs=scratch / "logs", store=Store(scratch), require_gpu=True, reference_memory_gb=cap_gb
    )
    settings = Settings(dtype="bfloat16", lora=1)
    return CaseContext(
        session, Case(id="offload", suite="", model_name="", model=model, shape=shape_of(model), settings=settings)
    )


def with_a_full_gpu(context: CaseContext) -> bool:
    """The engine's process takes all free memory, so the reference can start only once the engine has gone."""
    with context.session:
        engine = EngineHandle(context)
        run = engine.run(probes.ragged_batch())
        worker = engine.worker()
        worker.call("builtins:exec", FILL, timeout=60)
        outcome = ReferenceHandle(context).judge(run).outcome
        print(f"full GPU: {outcome}; the engine was {'kept' if worker.alive else 'released'}", flush=True)
        again = ReferenceHandle(context).judge(engine.run(probes.stopping())).outcome
        print(f"the next probe, on a reloaded engine: {again}")
        return outcome == again == "passed" and not worker.alive


def with_a_cap(context: CaseContext) -> bool:
    with context.session:
        cap_gb = context.session.reference_memory_gb
        run = EngineHandle(context).run(probes.ragged_batch(), probes.evicted_adapters(context.artifacts.adapters))
        started = time.monotonic()
        verdict = ReferenceHandle(context).judge(run)
        seconds = time.monotonic() - started
        (streamed, peak) = context.ask_reference(reference_worker.memory)
        print(f"cap {cap_gb} GB: streamed {streamed}, peak {peak / 1e9:.2f} GB, {verdict.outcome} in {seconds:.0f} s")
        print(f"  {verdict.findings[0]}", flush=True)
        return verdict.outcome == "passed" and streamed == (cap_gb is not None)


def main(scratch: Path) -> bool:
    held = [with_a_full_gpu(open_case(Model(miniature="llama"), scratch))]
    make_miniature(miniature_config("llama") | SIZE, folder := scratch / "model")
    size_gb = sum(file.stat().st_size for file in folder.glob("*.safetensors")) / 1e9
    print(f"the model takes {size_gb:.2f} GB in float32")
    held += [with_a_cap(open_case(Model(source=str(folder)), scratch, cap)) for cap in (round(size_gb / 4, 3), None)]
    return all(held)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(not main(Path(temporary)))
