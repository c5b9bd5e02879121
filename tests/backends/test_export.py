import pytest
import torch

from enginegate import data
from enginegate.contract import Scorer, Venue
from enginegate.modeling.checkpoint import quantize
from enginegate.modeling.loading import load_model, load_tokenizer
from enginegate.plan.settings import Settings
from enginegate.reference.model import ReferenceModel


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
    tokens = torch.tensor([tokenizer.encode(data.passages()[0])[:24]])
    original = model(tokens).logits[0]
    quantize(model, tokenizer, settings, data.calibration_text()[:2])
    requantize_resmooth_fused_llm_layers(model)
    simulated = model(tokens).logits[0]
    with torch.inference_mode():
        export_hf_checkpoint(model, export_dir=tmp_path)

    ours = ReferenceModel(Scorer(folder=source, export=tmp_path), Venue("cpu")).logits(tuple(tokens[0].tolist()), 24)
    # The first positions come before any value can have fallen on the other side of a rounding boundary.
    assert (ours - simulated)[:4].abs().median() < 0.02 * (original - simulated)[:4].abs().median()
