"""Finds the examples of an accuracy task."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from enginegate.data import FOLDER, calibration_text
from enginegate.data.records import Example, read_examples
from enginegate.errors import InputError, SetupError
from enginegate.plan.schema import Task
from enginegate.plan.settings import Settings

_CNN_REPOSITORY = "abisee/cnn_dailymail"
_SUFFIXES = (".parquet", ".jsonl", ".csv", ".tsv")


def examples_of(task: Task) -> list[Example]:
    examples = read_examples(_file(task))
    if task.shuffle is not None:
        examples = [examples[index] for index in np.random.default_rng(task.shuffle).permutation(len(examples))]
    return examples[: task.samples or (20 if task.data == "cnn_dailymail" else None)]


def calibration_samples(count: int) -> list[str]:
    """The bundled passages if there are enough, else CNN/DailyMail articles that no task is scored on."""
    if count <= len(bundled := calibration_text()):
        return bundled[:count]
    articles = [example.prompt for example in read_examples(_cnn_dailymail("validation"))[:count]]
    if len(articles) < count:
        raise InputError(f"calibration_samples is {count}, but CNN/DailyMail's validation split has {len(articles)}.")
    return articles


def data_files(tasks: Sequence[Task], settings: Settings) -> list[Path]:
    """Those that a case reads, beyond what is bundled."""
    many = settings.quantized and settings.calibration_samples > len(calibration_text())
    return [_file(task) for task in tasks if task.data != "bundled"] + ([_cnn_dailymail("validation")] if many else [])


def _file(task: Task) -> Path:
    if task.data == "bundled":
        return FOLDER / f"{task.kind}.jsonl"
    if task.data != "cnn_dailymail":
        return _split(path, "test") if (path := Path(task.data)).is_dir() else path
    return _cnn_dailymail("test")


def _cnn_dailymail(split: str) -> Path:
    if (root := os.environ.get("LLM_MODELS_ROOT")) and (local := Path(root, "datasets", "cnn_dailymail")).is_dir():
        return _split(local, split)
    import huggingface_hub as hub

    try:
        return Path(hub.hf_hub_download(_CNN_REPOSITORY, f"3.0.0/{split}-00000-of-00001.parquet", repo_type="dataset"))
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        raise SetupError(
            f"CNN/DailyMail could not be fetched from the hub ({type(error).__name__}). Put {_CNN_REPOSITORY} in "
            "LLM_MODELS_ROOT/datasets/cnn_dailymail, name its folder as the task's data, or use 'bundled'."
        ) from None


def _split(folder: Path, split: str) -> Path:
    """CNN/DailyMail keeps each version in a subfolder, and the last is the one in use."""
    found = sorted(file for file in folder.rglob(f"{split}*") if file.suffix.lower() in _SUFFIXES)
    if not found:
        raise InputError(
            f"{folder} holds no {split} split ({split}*{f', {split}*'.join(_SUFFIXES)}). Name the file itself."
        )
    return next(file for file in found if file.parent == found[-1].parent)
