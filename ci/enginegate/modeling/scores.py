"""From logits to the log-probabilities that an engine reports."""

import numpy as np
import torch

from enginegate.contract import TOP_LOGPROBS, Scores, Tokens

_SCORED_AT_ONCE = 64


def score(logits: torch.Tensor, following: Tokens) -> Scores:
    ids, logprobs = [np.empty((0, TOP_LOGPROBS + 1), np.int64)], [np.empty((0, TOP_LOGPROBS + 1))]
    # A few rows at a time, so that the vocabulary-sized temporaries stay small.
    for start in range(0, len(following), _SCORED_AT_ONCE):
        tokens = torch.tensor(following[start : start + _SCORED_AT_ONCE], device=logits.device)[:, None]
        rows = logits[start : start + len(tokens)].float().log_softmax(dim=-1)
        wanted = torch.cat((tokens, rows.topk(TOP_LOGPROBS).indices), dim=1)
        ids.append(wanted.cpu().numpy())
        logprobs.append(rows.gather(1, wanted).double().cpu().numpy())
    return Scores(np.concatenate(ids), np.concatenate(logprobs))
