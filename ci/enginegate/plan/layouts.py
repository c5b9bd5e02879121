"""Chooses `tp: auto` and `ep: auto` for a machine."""

from collections.abc import Callable, Collection
from dataclasses import replace

from enginegate.plan.case import Case
from enginegate.plan.machine import Machine
from enginegate.plan.placement import smallest_tp

NO_TP_FITS = "no legal TP makes the weights fit this machine's GPUs"


def chosen_layout(
    case: Case, axes: Collection[str], machine: Machine, refusal: Callable[[Case], str | None]
) -> tuple[Case, str | None]:
    """The case with these of `tp` and `ep` chosen, and why it is impossible, if it is.

    TP is the smallest that fits. EP is the largest that the model allows and that `refusal` has nothing against.
    """
    shape = case.shape
    if reason := shape.impossible_format(case.settings):
        return case, reason
    if "tp" in axes:
        tp = smallest_tp(shape, case.settings, machine)
        if tp is None:
            return case, NO_TP_FITS
        case = replace(case, settings=case.settings.replace(tp=tp))
    if "ep" in axes:
        for ep in range(case.settings.tp, 1, -1):
            split = replace(case, settings=case.settings.replace(ep=ep))
            if not shape.impossible_layout(split.settings) and not refusal(split):
                return split, None
    return case, shape.impossible_layout(case.settings)
