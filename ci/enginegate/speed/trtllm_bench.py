"""Rounds of TensorRT-LLM's own benchmark, each a process of its own."""

from dataclasses import replace

from enginegate.backends.trtllm.line import runtime_of
from enginegate.backends.trtllm.spec import TrtllmSpec
from enginegate.errors import Unsupported
from enginegate.harness.context import CaseContext
from enginegate.launch.srun import Allocation
from enginegate.launch.worker import WorkerLost
from enginegate.speed.track import Side
from enginegate.speed.workload import ENGINE, Round, Workload

LOOKS = (4, 6, 10, 16)
ROLE = "bench"
_TURNS = 8
"""Requests for each client, so that starting and draining are a small part of a run."""


def require_applicable(context: CaseContext) -> None:
    backend, case, machine = context.session.backend, context.case, context.session.machine
    if not isinstance(backend, TrtllmSpec):
        raise Unsupported("trtllm-bench runs only the trtllm backend's engines")
    if runtime_of(backend.line, case.settings) == "runner":
        raise Unsupported("trtllm-bench uses the LLM API, which refuses an engine with no attention plugin")
    if case.has_adapters:
        raise Unsupported("trtllm-bench would time this case without its adapters")
    if isinstance(machine, Allocation) and len({machine.homes[gpu.uuid] for gpu in context.placement.gpus}) > 1:
        raise Unsupported("trtllm-bench starts its own ranks, all on one node")


def one_round(context: CaseContext, side: Side, workload: Workload) -> list[Round]:
    clients = workload.clients or workload.batch
    count = max(workload.requests, _TURNS * clients)
    requests = workload.fresh(count, workload.output_tokens, side.job.shape.vocab, side.job.settings.beams)
    try:
        figures, report = context.workers.tool(ROLE, side.job.settings.ranks).call(
            "enginegate.backends.trtllm.bench:run",
            *(side.folder, side.job, requests, clients),
            timeout=context.session.timeout_of(context.case),
        )[0]
    except WorkerLost as error:
        raise context.blame("trtllm-bench failed", error) from None
    context.ranks = [replace(report, device=context.placement.gpus[0].name) if context.placement.gpus else report]
    return [{ENGINE: figures}]
