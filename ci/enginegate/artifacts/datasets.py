"""Finds the files of a task's data set, and chooses its examples."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from enginegate.artifacts.bundled import FOLDER, calibration_text
from enginegate.artifacts.prompts import Example, read_examples, read_prompts
from enginegate.artifacts.tables import SUFFIXES
from enginegate.errors import InputError, SetupError
from enginegate.plan.schema import Task
from enginegate.plan.settings import Settings

__all__ = ["Example", "read_examples", "read_prompts"]  # passed on, so that callers need only this module

_CNN_REPOSITORY = "abisee/cnn_dailymail"
_CNN_SAMPLES = 20
"""How many articles of CNN/DailyMail a task takes, unless it gives `samples`."""
_PART = re.compile(r"[a-z]+[-_. ]?(?:part|shard)?[-_.]?(?P<number>\d+)(?:-of-(?P<count>\d+))?(?:-[0-9a-f]+)?")
"""The name, without its suffix, of one of the numbered files of a split."""
_VERSION = re.compile(r"\d+(?:\.\d+)+")


def examples_of(task: Task, notes: list[str] | None = None) -> list[Example]:
    """The examples on which a task is scored, after its `shuffle` and `samples`."""
    examples = [example for file in _task_files(task) for example in read_examples(file, notes)]
    if task.shuffle is not None:
        import numpy as np  # slow to import, and planning seldom needs it

        order = np.random.default_rng(task.shuffle).permutation(len(examples))
        examples = [examples[index] for index in order]
    if task.samples:
        return examples[: task.samples]
    if task.data == "cnn_dailymail":
        return examples[:_CNN_SAMPLES]
    return examples


def calibration_samples(count: int) -> list[str]:
    """The bundled passages if there are enough, else CNN/DailyMail articles that no task is scored on."""
    bundled = calibration_text()
    if count <= len(bundled):
        return bundled[:count]
    articles = [example.prompt for file in _cnn_dailymail("validation") for example in read_examples(file)][:count]
    if len(articles) < count:
        raise InputError(f"calibration_samples is {count}, but CNN/DailyMail's validation split has {len(articles)}.")
    return articles


def data_files(tasks: Sequence[Task], settings: Settings) -> list[Path]:
    """The data sets that a case reads, beyond what is bundled."""
    files = [file for task in tasks if task.data != "bundled" for file in _task_files(task)]
    if _calibrates_on_articles(settings):
        files += _cnn_dailymail("validation")
    return files


def uses_cnn_dailymail(tasks: Sequence[Task], settings: Settings) -> bool:
    return _calibrates_on_articles(settings) or any(task.data == "cnn_dailymail" for task in tasks)


def local_cnn_dailymail() -> Path | None:
    """Its folder under LLM_MODELS_ROOT, if it is there."""
    root = os.environ.get("LLM_MODELS_ROOT")
    if root and Path(root, "datasets", "cnn_dailymail").is_dir():
        return Path(root, "datasets", "cnn_dailymail")
    return None


def _calibrates_on_articles(settings: Settings) -> bool:
    return settings.quantized and settings.calibration_samples > len(calibration_text())


def _task_files(task: Task) -> list[Path]:
    if task.data == "bundled":
        return [FOLDER / f"{task.kind}.jsonl"]
    if task.data == "cnn_dailymail":
        return _cnn_dailymail("test")
    path = Path(task.data)
    return _split_files(path, "test") if path.is_dir() else [path]


def _cnn_dailymail(split: str) -> list[Path]:
    """The files of a split, from LLM_MODELS_ROOT or else the hub."""
    if local := local_cnn_dailymail():
        return _split_files(local, split)
    import huggingface_hub as hub

    try:
        file = hub.hf_hub_download(_CNN_REPOSITORY, f"3.0.0/{split}-00000-of-00001.parquet", repo_type="dataset")
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        raise SetupError(
            f"CNN/DailyMail could not be fetched from the hub ({type(error).__name__}). Put {_CNN_REPOSITORY} in "
            "LLM_MODELS_ROOT/datasets/cnn_dailymail, name its folder as the task's data, or use 'bundled'."
        ) from None
    return [Path(file)]


def _split_files(folder: Path, split: str) -> list[Path]:
    """The one file of a split, or all of its numbered parts in order."""
    found = [file for file in sorted(folder.rglob(f"{split}*")) if _is_data(file.relative_to(folder))]
    # A .json file beside the others more likely describes the split.
    found = [file for file in found if file.suffix.lower() != ".json"] or found
    if not found:
        patterns = ", ".join(f"{split}*{suffix}" for suffix in SUFFIXES)
        raise InputError(f"{folder} holds no {split} split ({patterns}). Name the file itself.")
    files = _of_latest_version(found)
    parts = {file: part for file in files if (part := _PART.fullmatch(file.stem))}
    kinds = {(file.parent, file.suffix) for file in files}
    if len(files) > 1 and (len(parts) < len(files) or len(kinds) > 1):
        names = ", ".join(str(file.relative_to(folder)) for file in files)
        raise InputError(f"{folder} holds more than one {split} split: {names}. Name one file, or its folder.")
    for file, part in parts.items():
        if part["count"] and int(part["count"]) != len(files):
            raise InputError(f"{file} is one of {int(part['count'])} parts, but its folder has {len(files)}.")
    return sorted(parts, key=lambda file: int(parts[file]["number"])) or files


def _is_data(file: Path) -> bool:
    """Editors and download tools keep copies in hidden folders."""
    return file.suffix.lower() in SUFFIXES and not any(part.startswith(".") for part in file.parts)


def _of_latest_version(files: list[Path]) -> list[Path]:
    """Of folders that differ only in a version, as CNN/DailyMail's do, the last is the one in use."""
    folders = {file.parent for file in files}
    if len({_VERSION.sub("", str(folder)) for folder in folders}) > 1:
        return files
    latest = max(folders, key=lambda folder: [int(number) for number in re.findall(r"\d+", str(folder))])
    return [file for file in files if file.parent == latest]
