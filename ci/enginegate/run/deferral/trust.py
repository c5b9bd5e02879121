"""Which code `judge` may run without --trust-remote-code. A recording is data, and cannot allow any."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from enginegate.artifacts.sources import locate
from enginegate.errors import GateError, InputError
from enginegate.harness.pending import RunQuestion, ScalesQuestion
from enginegate.plan.case import Case
from enginegate.plan.schema import Model
from enginegate.plan.suite import reference_of
from enginegate.run.deferral.archive import Recording
from enginegate.run.deferral.format import StoredCheck

_REMEDY = "To let it run here, add --trust-remote-code."


def require_trusted_models(cases: Sequence[Case], catalogue: Mapping[str, Model]) -> None:
    """Refuse a case that ran code which the catalogue does not trust. This needs no folder, so it comes first."""
    for case in cases:
        listed = catalogue.get(case.model_name)
        if case.model.trust_remote_code and not (listed and listed.trust_remote_code):
            raise InputError(f"{case.id} ran its model's own code. {_REMEDY}")


def require_trusted_folders(recording: Recording, folders: Mapping[str, Path], catalogue: Mapping[str, Model]) -> None:
    """Refuse such a case if it would load a model from any folder but those of its entry in the catalogue."""
    cases = [case for case in recording.manifest.plan.cases if case.model.trust_remote_code]
    trusted = {name: _folders_of(catalogue[name], catalogue) for name in {case.model_name for case in cases}}
    for case in cases:
        for result in recording.manifest.results:
            if "recorded" not in result.facts or result.facts.get("case") != case.id:
                continue
            for folder in _models_in(recording.check(result.facts["recorded"], folders.__getitem__)):
                if folder.resolve() not in trusted[case.model_name]:
                    raise InputError(
                        f"{case.id} ran its model's own code, and {folder} is not a folder that models.yaml trusts "
                        f"for {case.model_name}. {_REMEDY}"
                    )


def _folders_of(listed: Model, catalogue: Mapping[str, Model]) -> set[Path]:
    """Those of a model and its reference, at the catalogue's revisions and not the recording's."""
    folders = set()
    for model in (listed, reference_of(listed, catalogue)):
        if model and model.source:
            with contextlib.suppress(GateError):  # it is not here, so nothing is loaded from it
                folders.add(locate(model, weights=False).resolve())
    return folders


def _models_in(check: StoredCheck) -> Iterator[Path]:
    """The folders that judging a check loads as models, whatever role the recording gives them."""
    if check.reference:
        yield check.reference
    for question in check.questions:
        if isinstance(question, RunQuestion | ScalesQuestion) and question.export:
            yield question.export
        if isinstance(question, ScalesQuestion):
            yield question.source
