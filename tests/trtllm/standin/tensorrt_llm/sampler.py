"""What the PyTorch runtime's samplers refuse, ignore and die of."""

from tensorrt_llm.strict import LINE


def validate(params, args):
    """Refuses one request at admission, as only the later samplers do."""
    if LINE == "1.2":
        return
    if params.use_beam_search and params.logprobs:
        raise ValueError("beams take no log-probabilities but the chosen token's")
    speculation = args.speculative_config
    if speculation and speculation.in_one_model:
        if _asks_for_scores(params):
            raise ValueError("speculation returns no logits or log-probabilities")
        if params.embedding_bias is not None:
            raise ValueError("speculation takes no embedding_bias")
        if params.repetition_penalty and not speculation.enable_penalty:
            raise ValueError("speculation takes penalties only with enable_penalty")


def ignores_penalties_and_seeds(args):
    return LINE == "1.2" and args.sampler_type != "TRTLLMSampler"


def cause_of_death(batch, args):
    """The message of the error that this batch would raise inside the loop, or None."""
    if LINE != "1.2":
        return None
    biased = sum(params.embedding_bias is not None for params in batch)
    speculation = args.speculative_config
    if 0 < biased < len(batch):
        return ""  # a bare assertion
    if speculation and speculation.in_one_model and any(map(_asks_for_scores, batch)):
        return "this sampler has no logits"
    if speculation and biased > 1:
        return "the biases do not match the rows of the drafts"
    return None


def _asks_for_scores(params):
    return params.return_generation_logits or params.return_context_logits or params.logprobs is not None
