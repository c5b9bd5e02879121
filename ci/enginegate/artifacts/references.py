"""Checks the files of the models that others are compared with, before any work is done."""

from collections.abc import Sequence
from pathlib import Path

from enginegate.artifacts.formats import shipped_formats
from enginegate.artifacts.model_files import read_json, require_whole_weights
from enginegate.artifacts.sources import local_folder, locate, shape_of
from enginegate.errors import InputError
from enginegate.plan.case import Case
from enginegate.plan.schema import Model
from enginegate.plan.suite import model_error

_SETTINGS_FILES = ("generation_config.json", "tokenizer_config.json", "special_tokens_map.json")
_VOCABULARY_FILES = ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken")


def is_quantized_checkpoint(folder: Path) -> bool:
    """Whether the folder is a quantized model in Hugging Face's layout, and not a compiled or split one."""
    return not any(folder.glob("rank*")) and any(shipped_formats(folder))


def check_references(cases: Sequence[Case], suites: Path, weights: bool = True) -> None:
    """Raise an InputError, with its line of models.yaml, for a reference that is needed or could not serve as one."""
    for case in cases:
        if case.quality_budget is not None and not case.has_original:
            problem = InputError(
                f"it ships quantized, so the quality_budget of the {case.suite} suite needs the model that it was "
                "made from. Name that as its `reference`."
            )
            raise model_error(suites, case.model_name, "source", problem)
    references = {case.model_name: case.reference for case in cases if case.reference}
    for name, reference in references.items():
        try:
            _check(reference, weights)
        except InputError as error:
            raise model_error(suites, name, "reference", error) from None


def _check(reference: Model, weights: bool) -> None:
    """Of a model on the hub only config.json is fetched, and not even that if models.yaml gives its shape."""
    is_here = local_folder(reference) is not None
    shape = reference.shape
    if is_here or not shape:
        shape = shape_of(reference)
    if shape.quantized:
        raise InputError(f"{reference.source} is quantized. Name the model that it was made from.")
    if not is_here:
        return
    folder = locate(reference, weights)
    if not any(file for pattern in _VOCABULARY_FILES for file in folder.glob(pattern)):
        raise InputError(f"{folder} has no tokenizer files. Save the tokenizer beside the weights.")
    for name in _SETTINGS_FILES:
        if (folder / name).is_file():
            read_json(folder / name)
    if weights:
        require_whole_weights(folder)
