"""Imports a worker's large libraries before they are needed."""

import gc
import importlib
import sys
import traceback
from collections.abc import Sequence


def import_ahead(modules: Sequence[str]) -> None:
    if all(module in sys.modules for module in modules):
        return
    # Imports make a million objects that live for ever. Sweeping them again at every unload costs seconds.
    gc.collect()
    gc.disable()
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception:  # only a head start: the first call meets the same error and reports it
            traceback.print_exc()
    gc.freeze()
    gc.enable()
