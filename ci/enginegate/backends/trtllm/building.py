"""The calls and the command that turn a Hugging Face folder into a TensorRT engine, on the 1.2 line."""

from pathlib import Path

from enginegate.backends.trtllm.calls import Call
from enginegate.backends.trtllm.line import runtime_of
from enginegate.backends.trtllm.lora import lora_of, tunes_prompts
from enginegate.contract import BLOCK_TOKENS, Job
from enginegate.plan.settings import Settings

Flags = dict[str, str | int | bool | list[str]]
"""trtllm-build's, without their dashes. True is a switch."""

AWQ_GROUP = 128
"""How many weights share one AWQ scale."""
VIRTUAL_TOKENS = 64
"""Room for each request's tuned prompt."""
_MODEL = "tensorrt_llm.models:PretrainedModel"
_DEFAULT_NUM_TOKENS = 8192
"""TensorRT-LLM's own default for `max_num_tokens`."""


def sequence_limit(job: Job) -> int:
    """`max_seq_len`, or the model's own limit if that is less."""
    return min(job.settings.max_seq_len, job.shape.positions or job.settings.max_seq_len)


def token_limit(job: Job) -> int:
    """How many tokens one step may hold. Without chunking, that must be a whole prompt."""
    return job.settings.prefill_chunk or max(_DEFAULT_NUM_TOKENS, sequence_limit(job))


def model_class_call(source: Path, job: Job) -> Call:
    """The call that finds TensorRT-LLM's class for this model."""
    # from_hugging_face on the automatic class would not pass the trust on.
    target = "tensorrt_llm.models.automodel:AutoModelForCausalLM.get_trtllm_model_class"
    return Call(target, {"hf_model_or_dir": str(source), "trust_remote_code": job.trusted})


def convert_calls(source: Path, job: Job, rank: int, out: Path) -> tuple[Call, Call]:
    """The call that loads one rank's share, and the call that saves it."""
    settings = job.settings
    layout = {"world_size": settings.ranks, "rank": rank, "tp_size": settings.tp, "pp_size": settings.pp}
    if job.shape.experts:
        layout |= {"moe_tp_size": settings.tp // settings.ep, "moe_ep_size": settings.ep}
    arguments = {
        "hf_model_or_dir": str(source),
        "dtype": settings.dtype,
        "mapping": Call("tensorrt_llm.mapping:Mapping", layout),
        # Phi-3's loader trusts a model's own code unless told not to.
        "trust_remote_code": job.trusted,
    }
    if settings.embedding in ("vocab", "hidden"):
        arguments["use_parallel_embedding"] = True
        arguments["embedding_sharding_dim"] = 1 if settings.embedding == "hidden" else 0
    return (
        Call(f"{_MODEL}.from_hugging_face", arguments),
        Call(f"{_MODEL}.save_checkpoint", {"output_dir": str(out), "save_config": rank == 0}),
    )


def quantize_call(source: Path, job: Job, calibration: Path, out: Path) -> Call:
    """The call that calibrates on the texts in the folder `calibration`, and writes every rank's checkpoint."""
    settings = job.settings
    arguments = {
        "model_dir": str(source),
        "device": job.device,
        "calib_dataset": str(calibration),
        "dtype": settings.dtype,
        "qformat": settings.quant or "full_prec",
        "kv_cache_dtype": settings.kv_cache,
        "calib_size": settings.calibration_samples,
        "batch_size": 1,
        "calib_max_seq_length": 512,
        "awq_block_size": AWQ_GROUP,
        "output_dir": str(out),
        "tp_size": settings.tp,
        "pp_size": settings.pp,
        "cp_size": 1,
        "seed": 1234,
        "tokenizer_max_seq_length": 2048,
    }
    return Call("tensorrt_llm.quantization:quantize_and_export", arguments)


def gathers_context_logits(job: Job) -> bool:
    """Whether the engine is built to score prompts.

    An engine that can do so reuses no blocks, so the one that users would ship cannot.
    """
    settings = job.settings
    return not settings.block_reuse or settings.context_fmha == "off" or bool(job.extras & {"logits", "prompt tuning"})


def build_flags(job: Job) -> Flags:
    """trtllm-build's flags for this job. Each plugin is named, on or off: leaving a flag out does not turn it off."""
    settings = job.settings
    length = sequence_limit(job)
    fused = "disable" if settings.context_fmha == "off" else "enable"
    flags: Flags = {
        "max_batch_size": settings.max_batch_size,
        "max_input_len": min(settings.max_input_len or length, length),
        "max_seq_len": length,
        "max_num_tokens": token_limit(job),
        "max_beam_width": settings.beams,
        "tokens_per_block": BLOCK_TOKENS,
        "gemm_plugin": _gemm_plugin(settings),
        "gpt_attention_plugin": settings.dtype if settings.attention_plugin else "disable",
        "context_fmha": fused,
        "use_paged_context_fmha": fused,
        "workers": settings.build_workers,
    }
    if not settings.attention_plugin:
        flags |= {"kv_cache_type": "continuous", "remove_input_padding": "disable"}
    if gathers_context_logits(job):
        flags["gather_context_logits"] = True
    if tunes_prompts(job):
        flags["max_prompt_embedding_table_size"] = VIRTUAL_TOKENS * settings.max_batch_size
    if lora := lora_of(job, runtime_of("1.2", settings)):
        flags |= {"lora_plugin": settings.dtype, "max_lora_rank": lora.rank, "lora_target_modules": list(lora.modules)}
    return flags


def _gemm_plugin(settings: Settings) -> str:
    if not settings.gemm_plugin:
        return "disable"
    if settings.quant == "nvfp4":
        return "nvfp4"
    return settings.dtype


def build_command(checkpoint: Path, job: Job, out: Path, timing_cache: Path) -> list[str]:
    places: Flags = {
        "checkpoint_dir": str(checkpoint),
        "output_dir": str(out),
        "output_timing_cache": str(timing_cache),
    }
    if lora := lora_of(job, "engine"):
        places["lora_dir"] = str(lora.example.path)
    command = ["trtllm-build"]
    for name, value in (places | build_flags(job)).items():
        command.append(f"--{name}")
        if isinstance(value, list):
            command += value
        elif value is not True:
            command.append(str(value))
    return command


def build_config_call(job: Job) -> Call:
    """The BuildConfig for the LLM API to build with, when it is given a model or a checkpoint in place of an engine."""
    flags = build_flags(job)
    sizes = ("max_batch_size", "max_input_len", "max_seq_len", "max_num_tokens", "max_beam_width")
    arguments = {name: flags[name] for name in sizes}
    arguments["gather_context_logits"] = gathers_context_logits(job)
    return Call("tensorrt_llm.llmapi:BuildConfig", arguments)
