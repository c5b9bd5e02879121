"""Finds the examples of an accuracy task."""

import os
from pathlib import Path

import numpy as np

from enginegate.data import FOLDER
from enginegate.data.records import Example, read_examples
from enginegate.errors import InputError, SetupError
from enginegate.plan.schema import Task

_CNN_REPOSITORY, _CNN_FILE = "abisee/cnn_dailymail", "3.0.0/test-00000-of-00001.parquet"
_SUFFIXES = (".parquet", ".jsonl", ".csv")


def examples_of(task: Task) -> list[Example]:
    examples = read_examples(_file(task))
    if task.shuffle is not None:
        examples = [examples[index] for index in np.random.default_rng(task.shuffle).permutation(len(examples))]
    return examples[: task.samples or (20 if task.data == "cnn_dailymail" else None)]


def _file(task: Task) -> Path:
    if task.data == "bundled":
        return FOLDER / f"{task.kind}.jsonl"
    if task.data != "cnn_dailymail":
        return _test_split(path) if (path := Path(task.data)).is_dir() else path
    if (root := os.environ.get("LLM_MODELS_ROOT")) and (local := Path(root, "datasets", task.data)).is_dir():
        return _test_split(local)
    import huggingface_hub as hub

    try:
        return Path(hub.hf_hub_download(_CNN_REPOSITORY, _CNN_FILE, repo_type="dataset"))
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        raise SetupError(
            f"CNN/DailyMail could not be fetched from the hub ({type(error).__name__}). Put {_CNN_REPOSITORY} in "
            "LLM_MODELS_ROOT/datasets/cnn_dailymail, name its folder as the task's data, or use 'bundled'."
        ) from None


def _test_split(folder: Path) -> Path:
    """CNN/DailyMail keeps each version in a subfolder, and the last is the one in use."""
    found = sorted(file for file in folder.rglob("test*") if file.suffix in _SUFFIXES)
    if not found:
        raise InputError(f"{folder} holds no test split (test*{', test*'.join(_SUFFIXES)}). Name the file itself.")
    return next(file for file in found if file.parent == found[-1].parent)
