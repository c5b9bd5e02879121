import pytest

from enginegate.artifacts.miniatures import miniature_config
from enginegate.backends import choose_backend
from enginegate.backends.tensorrt import spec
from enginegate.backends.tensorrt.layout import MANIFEST, PLAN, EngineManifest
from enginegate.errors import InputError, SetupError
from enginegate.harness.session import Session
from enginegate.plan.case import Case
from enginegate.plan.machine import Gpu, Machine
from enginegate.plan.schema import Model
from enginegate.plan.settings import Settings
from enginegate.plan.shape import Shape

BACKEND = choose_backend("tensorrt")
SHAPE = Shape.from_config(miniature_config("llama"))
CASE = Case(id="", suite="", model_name="", model=Model(miniature="llama"), shape=SHAPE, settings=Settings())
H100, L40 = Gpu("GPU-0", "H100", 80, 90), Gpu("GPU-1", "L40", 48, 89)


@pytest.fixture
def installed(monkeypatch):
    def installed(*packages):
        monkeypatch.setattr(spec, "installed_version", lambda name: "1" if name in packages else None)

    return installed


@pytest.mark.parametrize(
    ("packages", "gpus", "chosen", "library"),
    [
        (["tensorrt_cu12"], [H100], [H100], "tensorrt"),
        (["tensorrt", "tensorrt_rtx"], [H100], [H100], "tensorrt"),
        (["tensorrt", "tensorrt_rtx"], [], [], "tensorrt_rtx"),
        (["tensorrt_rtx"], [H100, L40], [L40], "tensorrt_rtx"),
        (["tensorrt_rtx"], [H100], [], "tensorrt_rtx"),
    ],
)
def test_a_case_goes_to_a_gpu_that_the_library_runs_on(installed, packages, gpus, chosen, library):
    installed(*packages)
    placement = BACKEND.place(CASE, Machine(tuple(gpus)))
    assert (list(placement.gpus), placement.skip) == (chosen, None)
    assert spec.choose_library(bool(chosen)) == library


def test_tensorrt_alone_cannot_build_with_no_gpu(installed):
    installed("tensorrt")
    assert "only tensorrt-rtx builds engines with no GPU" in BACKEND.place(CASE, Machine()).skip


@pytest.mark.parametrize(("gpus", "reason"), [((), "needs 1 GPU"), ((H100,), "tensorrt-rtx does not run on H100")])
def test_require_gpu_refuses_onnx_runtime(installed, tmp_path, gpus, reason):
    installed("tensorrt_rtx")
    session = Session(backend=BACKEND, logs=tmp_path, machine=Machine(gpus), require_gpu=True)
    with session, pytest.raises(SetupError, match=reason):
        session.place(CASE)


@pytest.mark.parametrize(("packages", "missing"), [((), "neither tensorrt nor"), (("tensorrt", "torch"), "onnxscript")])
def test_missing_packages_exit_3_and_say_how_to_install(installed, cli, packages, missing):
    installed(*packages)
    done = cli("check", "any/model", "--backend", "tensorrt")
    assert done.returncode == 3
    assert missing in done.stderr and "pip install" in done.stderr


def test_planning_needs_nothing_installed(installed, cli, suites):
    installed()
    matrix = "matrices: [{models: [tiny], axes: {tp: [1, 2], quant: [none, fp8], lora: [0, 1]}}]"
    done = cli("plan", "--commands", "--backend", "tensorrt", "--tier", "nightly", "--suites", suites(matrix))
    text = " ".join(done.stdout.split())
    assert done.returncode == 0
    assert text.count("TensorRT builder: model.onnx to model.plan") == 1
    assert all(reason in text for reason in ("no TP or PP", "no quantize and dequantize", "no inputs for adapters"))


def test_experts_that_cannot_be_exported_are_left_out():
    mixtral = Shape.from_config(miniature_config("mixtral"))
    assert BACKEND.unsupported(mixtral, Settings()) is None
    assert "routing" in BACKEND.unsupported(mixtral.model_copy(update={"family": "qwen2_moe"}), Settings())


@pytest.mark.parametrize(("family", "reason"), [("lfm2", "recurrent state"), ("gemma3", "more than text")])
def test_a_family_that_cannot_be_exported_is_left_out(family, reason):
    assert reason in BACKEND.unsupported(Shape.from_config(miniature_config(family)), Settings())


def test_a_built_engine_settles_the_settings_unless_it_is_damaged(tmp_path):
    with pytest.raises(InputError, match=f"has no {MANIFEST}"):
        BACKEND.settled(tmp_path, {})
    axes = {"dtype": "float16", "attention": "eager", "beams": 2, "max_batch_size": 3}
    axes |= {"max_seq_len": 256, "max_input_len": 64}
    manifest = EngineManifest(**axes, max_length=256, cache=((2, 64),) * 2, library="tensorrt 11", plan_bytes=4)
    (tmp_path / MANIFEST).write_text(manifest.model_dump_json())
    (tmp_path / PLAN).write_bytes(b"plan")
    assert BACKEND.settled(tmp_path, {}) == axes
    (tmp_path / PLAN).write_bytes(b"pl")
    with pytest.raises(InputError, match="missing or damaged"):
        BACKEND.settled(tmp_path, {})
    (tmp_path / MANIFEST).write_text(manifest.model_dump_json().replace('"version":1', '"version":2'))
    with pytest.raises(InputError, match="version"):
        BACKEND.settled(tmp_path, {})
