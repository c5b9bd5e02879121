"""The model folders that TensorRT-LLM is given: the user's own, or a view of one with an edited configuration."""

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from enginegate.backends.trtllm.options import dtype_in
from enginegate.contract import Job
from enginegate.errors import InputError
from enginegate.models.folder import read_json


def without_code(folder: Path, job: Job) -> Path:
    """Parts of TensorRT-LLM run a model's own code unasked. Unless it is trusted, they get a folder with none."""
    configs = {
        name: read_json(folder / name) for name in ("config.json", "tokenizer_config.json") if (folder / name).is_file()
    }
    if job.trusted or not any("auto_map" in config for config in configs.values()):
        return folder
    for config in configs.values():
        config.pop("auto_map", None)
    return _view(folder, configs, with_code=False)


def in_dtype(folder: Path, job: Job) -> tuple[Path, list[str]]:
    """The PyTorch runtime takes its dtype from config.json, whatever it is told. Also returns what was overridden."""
    config, wanted = read_json(folder / "config.json"), job.settings.dtype
    served = dtype_in(job.options.get("model_kwargs") or {}) or dtype_in(config)
    if served == wanted:
        return folder, []
    if served and job.options.get("dtype", "auto") != "auto":
        raise InputError(
            f"--engine-options: the PyTorch runtime ignores `dtype: {wanted}`, and would serve this model in {served}. "
            "Drop the option, or change the dtype in the model's config.json."
        )
    view = _view(folder, {"config.json": config | {"dtype": wanted, "torch_dtype": wanted}}, with_code=True)
    return view, [f"dtype={wanted} in place of config.json's {served}, which is where the PyTorch runtime reads it"]


def scratch_folder() -> Path:
    """It goes when the worker does."""
    return Path(tempfile.mkdtemp(dir=os.environ["ENGINEGATE_SCRATCH"]))


def _view(folder: Path, configs: Mapping[str, Any], with_code: bool) -> Path:
    view = scratch_folder()
    for file in folder.iterdir():
        if file.name in configs:
            (view / file.name).write_text(json.dumps(configs[file.name]))
        elif with_code or file.suffix != ".py":
            (view / file.name).symlink_to(file.resolve())
    return view
