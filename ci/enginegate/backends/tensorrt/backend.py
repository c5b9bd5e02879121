"""Builds and loads engines of the tensorrt backend."""

import shutil
from pathlib import Path

import onnx

from enginegate.backends.base import Backend
from enginegate.backends.tensorrt.builder import build
from enginegate.backends.tensorrt.engine import TensorrtEngine
from enginegate.backends.tensorrt.export import export_graph
from enginegate.backends.tensorrt.layout import (
    ENGINE_AXES,
    GRAPH,
    GRAPHS,
    MANIFEST,
    PLAN,
    EngineManifest,
    SerializedEngine,
)
from enginegate.backends.tensorrt.library import load_tensorrt
from enginegate.backends.tensorrt.runtime import TensorrtRuntime
from enginegate.contract import Job
from enginegate.errors import SetupError
from enginegate.modeling.loading import context_length, load_config, require_device


class TensorrtBackend(Backend):
    """Exports a model to ONNX and compiles the graph. With no GPU, ONNX Runtime runs the graph for the engine."""

    def build(self, stage: str, folder: Path, job: Job, out: Path) -> None:
        if stage == GRAPHS:
            export_graph(folder, job.settings, out)
        else:
            _compile(folder, job, out)

    def load(self, folder: Path, job: Job) -> TensorrtEngine:
        manifest = EngineManifest.read(folder)
        device = require_device(job.device)
        if device.type == "cuda":
            plan = SerializedEngine((folder / PLAN).read_bytes(), manifest.profiles())
            step = TensorrtRuntime(load_tensorrt(on_gpu=True), plan, device)
            return TensorrtEngine(folder, manifest, job.settings, step, device)
        if not (folder / GRAPH).is_file():
            raise SetupError(f"{folder} was built for a GPU by {manifest.library}, and no GPU here can run it.")
        from enginegate.backends.tensorrt.emulation import OnnxRuntime

        emulated = (f"the {manifest.library} engine was built and not executed, ONNX Runtime ran its graph",)
        return TensorrtEngine(folder, manifest, job.settings, OnnxRuntime(folder / GRAPH), device, emulated)


def _compile(graph: Path, job: Job, out: Path) -> None:
    """Build an engine from the folder that `export_graph` wrote."""
    on_gpu = require_device(job.device).type == "cuda"
    trt = load_tensorrt(on_gpu)
    cache = _cache_sizes(graph / GRAPH)
    longest = job.settings.max_seq_len
    manifest = EngineManifest(
        **{axis: getattr(job.settings, axis) for axis in ENGINE_AXES},
        max_length=min(longest, context_length(load_config(graph)) or longest),
        cache=cache,
        library=trt.name,
    )
    plan_bytes = (out / PLAN).write_bytes(build(trt, graph / GRAPH, profiles=manifest.profiles()).data)
    # Only ONNX Runtime needs the graph, whose weights would double the folder.
    ignore = shutil.ignore_patterns(f"{GRAPH}*") if on_gpu else None
    shutil.copytree(graph, out, ignore=ignore, dirs_exist_ok=True)
    manifest = manifest.model_copy(update={"plan_bytes": plan_bytes})
    (out / MANIFEST).write_text(manifest.model_dump_json(indent=1))


def _cache_sizes(file: Path) -> tuple[tuple[int, int], ...]:
    """The heads and the head size of each cache tensor that the graph takes."""
    sizes = []
    for value in onnx.load(file, load_external_data=False).graph.input:
        if value.name.startswith("past."):
            _batch, heads, _positions, head_size = value.type.tensor_type.shape.dim
            sizes.append((heads.dim_value, head_size.dim_value))
    return tuple(sizes)
