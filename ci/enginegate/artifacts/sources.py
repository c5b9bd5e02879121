"""From a model's name to a local folder: a path, then LLM_MODELS_ROOT, then the hub."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from enginegate.artifacts.miniatures import miniature_config
from enginegate.artifacts.model_files import adapter_config, read_json
from enginegate.errors import InputError, SetupError
from enginegate.plan.schema import Model, Published
from enginegate.plan.shape import Shape

_HUB_NAME = re.compile(r"[\w][\w.-]*(/[\w][\w.-]*)?")
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]


def shape_of(model: Model) -> Shape:
    if model.miniature:
        return Shape.from_config(miniature_config(model.miniature))
    return Shape.from_config(read_json(config_file(model)))


def config_file(model: Model) -> Path:
    """Downloads no weights."""
    return (_local(model) or _download(model, ["config.json"])) / "config.json"


def locate(model: Model) -> Path:
    """The folder of a model that has a `source`, downloaded if need be."""
    folder = _local(model)
    if folder is None:
        small = [*_SMALL_FILES, *["*.py"] * model.trust_remote_code]
        folder = _download(model, [*small, "*.safetensors"])
        if not any(folder.glob("*.safetensors")):
            folder = _download(model, [*small, "pytorch_model*.bin"])
    if not any(folder.glob("*.safetensors")) and not any(folder.glob("pytorch_model*.bin")):
        raise InputError(f"{folder} holds no weights (*.safetensors or pytorch_model*.bin).")
    return folder


def locate_adapter(adapter: Published) -> Path:
    marker = "adapter_config.json"
    folder = _local(adapter, marker) or _download(adapter, [marker, "adapter_model.*"], marker)
    adapter_config(folder)
    return folder


def local_folder(model: Model | Published) -> Path | None:
    """The model's folder, unless it is a miniature or comes from the hub."""
    return next((path for path in _candidates(model) if path.is_dir()), None) if model.source else None


def _local(model: Model | Published, marker: str = "config.json") -> Path | None:
    source = model.source or ""
    folder = next((path for path in _candidates(model) if path.is_dir()), None)
    if folder is None:
        if not _HUB_NAME.fullmatch(source):
            raise InputError(f"{source}: no such folder. Give a model's folder, or a hub name such as org/model.")
        return None
    if not (folder / marker).is_file():
        raise InputError(f"{folder} has no {marker}. Give the folder that save_pretrained wrote.")
    return folder.resolve()


def _candidates(model: Model | Published) -> Iterator[Path]:
    source = model.source or ""
    yield Path(source).expanduser()
    if (root := os.environ.get("LLM_MODELS_ROOT")) and _HUB_NAME.fullmatch(source):
        if not Path(root).is_dir():
            raise InputError(f"LLM_MODELS_ROOT is {root}, which is not a folder. Correct it or unset it.")
        for relative in filter(None, (model.root_path, source, source.rpartition("/")[2])):
            yield Path(root) / relative


def _download(model: Model | Published, patterns: list[str], marker: str = "config.json") -> Path:
    import huggingface_hub as hub  # slow to import, and planning seldom needs it
    from huggingface_hub import errors
    from huggingface_hub.utils.tqdm import disable_progress_bars

    source = model.source or ""
    disable_progress_bars()

    def snapshot(offline: bool) -> Path:
        # Subfolders hold other formats of the same weights.
        return Path(
            hub.snapshot_download(
                source,
                revision=model.revision,
                allow_patterns=patterns,
                ignore_patterns=["*/*"],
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
            if ((cached := snapshot(offline=True)) / marker).is_file():
                return cached
        answer = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if getattr(answer, "status_code", None) in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            raise InputError(
                f"{source} is neither a folder here nor a model that the hub serves. "
                "Check the spelling; for a private model, set HF_TOKEN."
            ) from None
        raise SetupError(
            f"{source} is not in the local cache, and the hub could not be reached ({type(error).__name__}). "
            "Check the network and HF_HUB_OFFLINE, or put the model in a folder under LLM_MODELS_ROOT."
        ) from None
    if not (folder / marker).is_file():
        raise InputError(f"{source} has no {marker}, so transformers cannot load it.")
    return folder


def is_local(model: Model) -> bool:
    """Whether the model can be had with no network."""
    import huggingface_hub as hub

    if model.miniature or _local(model):
        return True
    return isinstance(hub.try_to_load_from_cache(str(model.source), "config.json", revision=model.revision), str)
