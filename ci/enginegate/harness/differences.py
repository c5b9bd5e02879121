"""Lists how the checkpoint under test differs from the reference's, to help explain a check that has failed."""

from enginegate.errors import GateError
from enginegate.harness.context import CaseContext
from enginegate.harness.remote import reference_worker

_MOST_SECONDS = 60.0
"""Two copies of a 70B model are 280 GB, and a failure's report should not wait until all that is read."""
_SHARE_OF_TIMEOUT = 0.25


def differences(context: CaseContext) -> list[str]:
    """A sentence for each config key or tensor that differs, and for whatever could not be compared.

    It is empty unless two checkpoints are at hand. It is worked out once for a case, and has no bearing on a verdict.
    """
    if context.differences is None:
        context.differences = _compare(context)
    return list(context.differences)


def _compare(context: CaseContext) -> list[str]:
    seconds = min(_MOST_SECONDS, _SHARE_OF_TIMEOUT * context.session.timeout_of(context.case))
    try:
        folders = context.artifacts.checkpoints_at_hand()
        if folders is None:
            return []
        copy, reference = folders
        if copy.samefile(reference):
            return []
        return context.ask_reference(reference_worker.compare_weights, copy, reference, seconds)
    except (GateError, OSError) as error:
        cause = str(error).partition("\n")[0]
        return [f"the checkpoints could not be compared: {cause}"]
