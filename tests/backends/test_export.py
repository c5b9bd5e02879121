import pytest
import torch

from enginegate.artifacts import bundled
from enginegate.contract import ReferenceDevice, Scorer
from enginegate.modeling.checkpoint import quantize
from enginegate.modeling.loading import load_model, load_tokenizer
from enginegate.modeling.reference.model import ReferenceModel
from enginegate.plan.settings import Settings


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", Settings(quant="int4_awq")),
        ("gpt2", Settings(quant="int8_wo")),
        ("gpt2", Settings(kv_cache="fp8")),
        ("phi", Settings(quant="int8_sq")),
        ("phi3", Settings(quant="fp8", kv_cache="fp8")),
        ("mixtral", Settings(quant="int8_wo")),
    ],
)
@pytest.mark.integration
def test_our_reading_of_an_export_is_modelopts_own_simulation(open_case, tmp_path, family, settings):
    """The engine and the reference share the reader, so something else has to vouch for it."""
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.unified_export_hf import requantize_resmooth_fused_llm_layers

    source = open_case(family).artifacts.source
    model, tokenizer = load_model(source, "float32"), load_tokenizer(source)
    # One value on the other side of a rounding boundary changes all that follows it, and which values those are
    # depends on the processor. So the sequences are short and many.
    tokens = torch.tensor([tokenizer.encode(passage)[:4] for passage in bundled.passages()])
    original = model(tokens).logits
    quantize(model, tokenizer, settings, bundled.calibration_text()[:2])
    requantize_resmooth_fused_llm_layers(model)
    simulated = model(tokens).logits
    with torch.inference_mode():
        export_hf_checkpoint(model, export_dir=tmp_path)

    reference = ReferenceModel(Scorer(folder=source, export=tmp_path), ReferenceDevice("cpu"))
    ours = torch.stack([reference.logits(tuple(sequence), 4) for sequence in tokens.tolist()])
    assert (ours - simulated).abs().median() < 0.02 * (original - simulated).abs().median()
