import json
from pathlib import Path

from tensorrt_llm.mapping import Mapping
from tensorrt_llm.models import PretrainedModel
from tensorrt_llm.strict import recorded

_ALGORITHMS = {"fp8": "FP8", "int8_wo": "W8A16", "int4_awq": "W4A16_AWQ", "full_prec": None}


@recorded("tensorrt_llm.quantization.quantize_and_export")
def quantize_and_export(model_dir, calib_dataset, calib_size, dtype, qformat, tp_size, pp_size, output_dir, **more):
    if "auto_map" in json.loads((Path(model_dir) / "config.json").read_text()):
        raise RuntimeError("the model's own code would have run")
    texts = [json.loads(line)["text"] for line in (Path(calib_dataset) / "train.jsonl").read_text().splitlines()]
    if len(texts) < calib_size or "cnn_dailymail" in calib_dataset:
        raise ValueError("the calibration folder cannot be used")
    formats = (_ALGORITHMS[qformat], more["kv_cache_dtype"] and "FP8")
    for rank in range(tp_size * pp_size):
        mapping = Mapping(world_size=tp_size * pp_size, rank=rank, tp_size=tp_size, pp_size=pp_size)
        PretrainedModel(model_dir, dtype, mapping, None, *formats).save_checkpoint(output_dir=output_dir)
