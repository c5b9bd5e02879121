"""Real exports and builds. Each model is cut to two layers, since the time of an export grows with them."""

from dataclasses import replace

import numpy as np
import pytest

from enginegate.backends import choose_backend
from enginegate.contract import Request
from enginegate.gates import probes
from enginegate.harness.context import CaseContext
from enginegate.harness.engine import EngineHandle
from enginegate.harness.reference import ReferenceHandle
from enginegate.harness.session import Session

pytestmark = pytest.mark.integration

TESTS = """
    import pytest
    from enginegate.contract import Request
    from enginegate.gates import probes

    def test_only_generates(engine):
        assert len(engine.generate([Request((5, 6), 3)])[0].outputs[0].tokens) == 3

    def test_fidelity(engine, reference):
        reference.judge(engine.run(probes.ragged_batch(), probes.beams())).require()

    def relu(trt, network):
        x = network.add_input("x", trt.float32, (4,))
        network.mark_output(network.add_activation(x, trt.ActivationType.RELU).get_output(0))

    @pytest.mark.in_worker
    def test_build(engine, build_engine):
        assert build_engine(relu).data.nbytes > 1000

    @pytest.mark.in_worker
    def test_run(engine, build_engine, run_engine):
        import torch

        run_engine(build_engine(relu), {"x": torch.ones(4)})
"""


def test_a_run_passes_and_says_that_the_engine_was_not_executed(command, suites, edited, llama, tmp_path):
    models = f"models: {{tiny: {{source: '{edited(llama, num_hidden_layers=2)}'}}}}"
    folder = suites("smoke: [{model: tiny, dtype: bfloat16, beams: 2}]", TESTS, models)
    done = command("run", "--backend", "tensorrt", "--suites", folder)
    assert done.returncode == 0, done.stdout
    assert (done.summary["counts"]["passed"], done.summary["counts"]["skipped"]) == (3, 1)
    assert sum("ONNX Runtime ran" in str(case) for case in done.summary["cases"] if case["outcome"] == "passed") == 3
    reports = [(tmp_path / "reports" / name).read_text() for name in ("summary.md", "summary.json", "junit.xml")]
    for text in (done.stdout, *reports):
        assert "engine was built and not executed, ONNX Runtime ran its graph" in " ".join(text.split())


def test_a_wrong_rope_base_fails_and_the_runtime_agrees_with_onnx_runtime(
    open_case, edited, llama, tmp_path, fake_runtime
):
    import torch

    from enginegate.backends.tensorrt.emulation import OnnxRuntime
    from enginegate.backends.tensorrt.engine import TensorrtEngine
    from enginegate.backends.tensorrt.layout import GRAPH, EngineManifest, cache_names

    original = edited(llama, num_hidden_layers=2)
    wrong = edited(original, rope_parameters={"rope_type": "default", "rope_theta": 5000.0})
    case = open_case(wrong, reference=original, beams=2, max_batch_size=3, max_input_len=200, prefill_chunk=64).case
    prompt = tuple(range(10, 210))
    requests = [Request(prompt, 4), Request((5,), 6), Request(prompt[:70], 2), Request(prompt[:9], 4, beams=2)]
    with Session(backend=choose_backend("tensorrt"), logs=tmp_path / "logs") as session:
        for reference, outcome in ((None, "passed"), (case.reference, "failed")):
            context = CaseContext(session, replace(case, reference=reference))
            engine = EngineHandle(context)
            assert ReferenceHandle(context).judge(engine.run(probes.ragged_batch())).outcome == outcome
        expected, folder = engine.generate(requests), engine.folder
        assert "past the limit of 200" in engine.generate([Request((*prompt, 1), 1)])[0].error

    manifest = EngineManifest.read(folder)
    inputs = dict.fromkeys(("input_ids", "position_ids", "attention_mask", "logit_rows"), torch.int64)
    inputs |= dict.fromkeys(cache_names("past", 2), torch.float32)
    outputs = dict.fromkeys(("logits", *cache_names("present", 2)), torch.float32)
    step = fake_runtime(OnnxRuntime(folder / GRAPH), inputs, outputs, manifest.profiles())
    engine = TensorrtEngine(folder, manifest, case.settings, step, torch.device("cpu"))
    for got, wanted in zip(engine.generate(requests), expected, strict=True):
        assert [output.tokens for output in got.outputs] == [output.tokens for output in wanted.outputs] != []
        np.testing.assert_allclose(got.outputs[0].scores.logprobs, wanted.outputs[0].scores.logprobs, atol=1e-4)
    engine.close()
