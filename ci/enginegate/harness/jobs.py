"""What a backend is told about a case."""

from collections.abc import Sequence
from pathlib import Path

from enginegate.contract import Adapter, Job
from enginegate.plan.case import Case


def job_of(case: Case, device: str, source: Path, adapters: Sequence[Adapter]) -> Job:
    return Job(
        source=source,
        name=case.model_name,
        shape=case.shape,
        settings=case.settings,
        device=device,
        adapters=tuple(adapters),
        lora_targets=case.model.lora_targets,
        trusted=case.model.trust_remote_code,
        options=case.options,
        server=case.server,
    )


def planned_job(case: Case, device: str) -> Job:
    """With names where the folders will be, since planning downloads and builds nothing."""
    names = [*(adapter.source for adapter in case.model.adapters), *(f"ADAPTER{n}" for n in range(case.settings.lora))]
    source = Path(case.model.source or f"MINIATURE-{case.model.miniature}")
    return job_of(case, device, source, [Adapter(name, Path(name)) for name in names])
