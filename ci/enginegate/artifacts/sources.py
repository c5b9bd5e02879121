"""From a model's name to a local folder: a path, then LLM_MODELS_ROOT, then the hub.

A GGUF file is given a folder in the store, so that nothing else need know of it.
"""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path

from enginegate.artifacts import gguf_source
from enginegate.artifacts.dimensions import read_shape
from enginegate.artifacts.formats import FORMAT_FILES
from enginegate.artifacts.miniatures import miniature_config
from enginegate.artifacts.model_files import adapter_config
from enginegate.artifacts.models_root import Search, revision_note, search_root
from enginegate.errors import InputError, SetupError
from enginegate.plan.case import Case
from enginegate.plan.schema import Model, Published
from enginegate.plan.shape import Shape

_HUB_NAME = re.compile(r"[\w][\w.-]*(/[\w][\w.-]*)?")
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
"""A model's configuration and tokenizer."""
_WEIGHTS = ["*.safetensors", "pytorch_model*.bin", gguf_source.INDEX]
_OTHER_FORMATS = ["*/*", "consolidated*"]
"""Subfolders and Mistral's own files hold the same weights again, in forms that transformers does not read."""
_NOT_SERVED = (401, 403, 404)
"""The HTTP statuses that mean a private model, or none of that name."""


def shape_of(model: Model) -> Shape:
    if model.miniature:
        return Shape.from_config(miniature_config(model.miniature))
    return read_shape(config_file(model).parent)


def config_file(model: Model) -> Path:
    """The model's config.json, downloaded if need be. No weights are downloaded."""
    folder = _local(model) or _download(model, ["config.json", *FORMAT_FILES, "*.index.json"])
    return folder / "config.json"


def locate(model: Model, weights: bool = True) -> Path:
    """The folder of a model that has a `source`, downloaded if need be.

    Without `weights`, only its configuration and tokenizer are fetched and required.
    """
    folder = _local(model)
    small = list(_SMALL_FILES)
    if model.trust_remote_code:
        small.append("*.py")
    if not weights:
        return folder or _download(model, small)
    if folder is None:
        folder = _download(model, [*small, "*.safetensors"])
        if not any(folder.glob("*.safetensors")):
            folder = _download(model, [*small, "pytorch_model*.bin"])
    if not any(file for pattern in _WEIGHTS for file in folder.glob(pattern)):
        advice = " To check a GGUF file, name the file itself." if any(folder.glob("*.gguf")) else ""
        raise InputError(f"{folder} holds no weights (*.safetensors or pytorch_model*.bin).{advice}")
    return folder


def locate_adapter(adapter: Published) -> Path:
    """The adapter's folder, downloaded if need be, and checked."""
    marker = "adapter_config.json"
    folder = _local(adapter, marker) or _download(adapter, [marker, "adapter_model.*"], marker)
    adapter_config(folder)
    return folder


def local_folder(model: Model | Published) -> Path | None:
    """The model's folder, unless it is a miniature or comes from the hub."""
    if file := gguf_file(model):
        return gguf_source.folder_of(file)
    return _first_folder(model) if model.source else None


def gguf_file(model: Model | Published) -> Path | None:
    """The file that stands for the model, unless it is an ordinary folder, a miniature or on the hub."""
    if not isinstance(model, Model) or not model.source:
        return None
    return gguf_source.find_file(Path(model.source).expanduser())


def is_local(model: Model) -> bool:
    """Whether the model can be had with no network."""
    import huggingface_hub as hub

    if model.miniature or gguf_file(model) or _local(model):
        return True
    cached = hub.try_to_load_from_cache(str(model.source), "config.json", revision=model.revision)
    return isinstance(cached, str)


def describe_sources(cases: Iterable[Case]) -> list[str]:
    """For each model, reference and adapter of the cases that is not simply what its name says, what was taken.

    Refuses to let one folder stand for two models, which a check could then compare with each other.
    """
    models = dict.fromkeys(model for case in cases for model in (case.model, case.reference) if model and model.source)
    named: list[Model | Published] = [*models, *(adapter for model in models for adapter in model.adapters)]
    _require_apart(named)
    return list(dict.fromkeys(filter(None, map(_describe, named))))


def _describe(model: Model | Published) -> str:
    if gguf_file(model):
        return ""
    if folder := _own_folder(model):
        doubt = revision_note(folder, model.revision)
        return f"{model.source} is a folder here. {doubt}" if doubt else ""
    search = _search(model)
    if search.folder is None:
        return " ".join([f"{model.source} comes from the hub.", *search.passed_over]) if search.passed_over else ""
    sentences = [f"{search.folder} stands for {model.source}."]
    if search.guessed:
        sentences.append("Only the last part of the name matches, so it may be another organisation's model.")
    sentences += [revision_note(search.folder, model.revision), *search.passed_over]
    return " ".join(filter(None, sentences))


def _require_apart(models: Iterable[Model | Published]) -> None:
    by_folder: dict[Path, list[Model | Published]] = {}
    for model in models:
        if folder := _first_folder(model):
            by_folder.setdefault(folder.resolve(), []).append(model)
    for folder, sharing in by_folder.items():
        searches = [_search(model) for model in sharing if not _own_folder(model)]
        # A name with no organisation, such as gpt2, is the hub's own short form of one that has.
        names = sorted({str(model.source) for model in sharing if "/" in str(model.source) or _own_folder(model)})
        if len(names) > 1 and any(search.guessed for search in searches):
            raise InputError(
                f"{folder} would stand for both {names[0]} and {names[1]}. "
                "Move it to ORGANISATION/NAME under LLM_MODELS_ROOT, or unset that variable."
            )
        revisions = sorted({model.revision for model in sharing if model.revision})
        if len(revisions) > 1 and searches:
            raise InputError(
                f"{folder} would stand for both revision {revisions[0]} and {revisions[1]} of {sharing[0].source}. "
                "Give each its own `root_path` in models.yaml, or unset LLM_MODELS_ROOT."
            )


def _local(model: Model | Published, marker: str = "config.json") -> Path | None:
    """The folder on this machine, which must hold the file `marker`, or None if the source is for the hub."""
    source = model.source or ""
    if file := gguf_file(model):
        return gguf_source.folder_of(file)
    folder = _first_folder(model)
    if folder is None:
        if source.endswith(".gguf"):
            raise InputError(f"{source}: no such file. A GGUF file must be on this machine.")
        if not _HUB_NAME.fullmatch(source):
            raise InputError(f"{source}: no such folder. Give a model's folder, or a hub name such as org/model.")
        return None
    if not (folder / marker).is_file():
        raise InputError(f"{folder} has no {marker}. Give the folder that save_pretrained wrote.")
    return folder.resolve()


def _first_folder(model: Model | Published) -> Path | None:
    return _own_folder(model) or _search(model).folder


def _own_folder(model: Model | Published) -> Path | None:
    """The source itself, if it is a folder."""
    path = Path(model.source or "").expanduser()
    return path if path.is_dir() else None


def _search(model: Model | Published) -> Search:
    return search_root(model) if _HUB_NAME.fullmatch(model.source or "") else Search()


def _download(model: Model | Published, patterns: list[str], marker: str = "config.json") -> Path:
    """Fetch the files that match `patterns` into the hub's cache. If the hub fails, use what the cache holds."""
    import huggingface_hub as hub  # slow to import, and planning seldom needs it
    from huggingface_hub import errors
    from huggingface_hub.utils.tqdm import disable_progress_bars

    source = model.source or ""
    disable_progress_bars()

    def snapshot(offline: bool) -> Path:
        return Path(
            hub.snapshot_download(
                source,
                revision=model.revision,
                allow_patterns=patterns,
                ignore_patterns=_OTHER_FORMATS,
                local_files_only=offline,
            )
        )

    try:
        folder = snapshot(offline=False)
    except errors.GatedRepoError:
        raise InputError(f"{source} is gated. Accept its terms on the hub and set HF_TOKEN.") from None
    except errors.RevisionNotFoundError:
        raise InputError(f"{source} has no revision {model.revision}. Correct it in models.yaml.") from None
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        with contextlib.suppress(Exception):
            cached = snapshot(offline=True)
            if (cached / marker).is_file():
                return cached
        failure = _download_error(source, error)
        raise type(failure)(" ".join([str(failure), *_search(model).passed_over])) from None
    if not (folder / marker).is_file():
        raise InputError(f"{source} has no {marker}, so transformers cannot load it.")
    return folder


def _download_error(source: str, error: Exception) -> InputError | SetupError:
    """Tell a wrong name, which is the user's mistake, from a hub that cannot be reached."""
    from huggingface_hub.errors import HFValidationError

    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    if getattr(response, "status_code", None) in _NOT_SERVED or isinstance(error, HFValidationError):
        return InputError(
            f"{source} is neither a folder here nor a model that the hub serves. "
            "Check the spelling; for a private model, set HF_TOKEN."
        )
    return SetupError(
        f"{source} is not in the local cache, and the hub could not be reached ({type(error).__name__}). "
        "Check the network and HF_HUB_OFFLINE, or put the model in a folder under LLM_MODELS_ROOT."
    )
