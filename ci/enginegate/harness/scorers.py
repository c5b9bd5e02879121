"""Which models a run is set against, and how much they can be expected to show."""

from dataclasses import replace

from enginegate.gates import fidelity
from enginegate.gates.quantization import QUALITY_SPREAD
from enginegate.gates.run import Run
from enginegate.gates.verdict import Finding
from enginegate.harness.context import CaseContext

NO_EXPORT = "this engine comes with no ModelOpt export to simulate"


class Scorers:
    def __init__(self, context: CaseContext, run: Run) -> None:
        settings, shape = run.settings, context.case.shape
        export = context.artifacts.export(settings)
        self.opaque = settings.quantized and export is None
        """Quantized in a way that the reference cannot see, so the control rounds the original model itself."""
        self.exact = replace(
            context.original,
            export=export,
            kv_cache=settings.kv_cache if export else None,
            weights_only=run.weights_only,
        )
        """The original model, or the simulation of the engine's checkpoint."""
        self.control = replace(self.exact, dtype=settings.dtype, attention=settings.attention, control=True)
        if export and run.profile.fp8_attention:
            # The simulation rounds keys and values as the engine does, so the rounding of queries would stand out.
            self.control = replace(self.control, rounds_queries=True)
        self.spread = fidelity.sequence_spread(shape, settings, run.weights_only)
        if self.opaque:
            self.control = replace(
                self.control, round_to_nearest=True, quant=settings.quant, kv_cache=settings.kv_cache
            )
            self.spread = fidelity.ROUTED_SPREAD if shape.experts else QUALITY_SPREAD
        routed = replace(self.exact, near_tie=fidelity.NEAR_TIE[settings.dtype])
        self.controls = [self.control, routed] if shape.experts else [self.control]
        noisy = self.opaque or (settings.rounds_activations and not run.weights_only)
        self.blind = fidelity.BLIND_WHEN_ROUNDING if noisy else fidelity.BLIND

    def qualified(self, finding: Finding) -> Finding:
        if not self.opaque:
            return finding
        formats = " and ".join(filter(None, (self.control.quant, self.control.kv_cache and "an FP8 cache")))
        note = f"Execution could not be told from quality: {NO_EXPORT}, so the control is plain rounding for {formats}."
        return replace(finding, summary=f"{finding.summary.rstrip('.')}. {note}")
