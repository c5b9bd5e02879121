"""Writes the folder. Its arguments are the folder, and the model's files in their order."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers

from enginegate.artifacts.gguf_source import INDEX, INDEX_VERSION, link_name
from enginegate.errors import InputError, SetupError
from enginegate.modeling.gguf_folder.config import model_config
from enginegate.modeling.gguf_folder.header import Header
from enginegate.modeling.gguf_folder.tensors import tensor_index
from enginegate.modeling.gguf_folder.tokenizer import generation_config, make_tokenizer, token_id


def write_folder(out: Path, files: Sequence[Path]) -> None:
    header = Header(files)
    stated = model_config(header)
    marks = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    config = transformers.AutoConfig.for_model(**stated, **marks)
    tensors = tensor_index(header, config)
    config.bos_token_id = token_id(header, "bos")
    config.eos_token_id = token_id(header, "eos")
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]

    out.mkdir(exist_ok=True)
    make_tokenizer(header).save_pretrained(out)
    config.save_pretrained(out)
    _write_json(out / "generation_config.json", generation_config(header))
    links = [link_name(file) for file in files]
    for link, file in zip(links, files, strict=True):
        (out / link).symlink_to(file)
    _write_json(out / INDEX, {"version": INDEX_VERSION, "files": links, "tensors": tensors})


def _write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=1), encoding="utf-8")


def main() -> None:
    """An error that is meant for the user goes to stdout, as the last line, and its class is the exit code."""
    out, *files = map(Path, sys.argv[1:])
    try:
        write_folder(out, files)
    except (InputError, SetupError) as error:
        print(json.dumps(str(error)))
        sys.exit(error.exit_code)


if __name__ == "__main__":
    main()
