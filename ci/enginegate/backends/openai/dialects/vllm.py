"""vLLM, which names tokens by id on request and scores prompts too."""

from enginegate.backends.openai.dialects.base import Dialect, cached_tokens, extended_settings, messages, token_ids
from enginegate.backends.openai.turn import Step, Turn
from enginegate.contract import TOP_LOGPROBS, Chat, Request, Tokens


class Vllm(Dialect):
    name, owner, version_path = "vLLM", "vllm", "/version"
    overridden = ()

    def generate(self, prompt: Tokens, request: Request) -> Turn:
        body = extended_settings(request, no_top_k=-1) | {
            "model": self.model,
            "prompt": list(prompt),
            "max_tokens": request.max_tokens,
            "seed": request.sampling.seed,
            "ignore_eos": request.ignore_eos,
            "return_tokens_as_token_ids": True,
            "return_token_ids": True,
            "logprobs": TOP_LOGPROBS if self.asks_scores else None,
            "prompt_logprobs": TOP_LOGPROBS if request.score_prompt else None,
        }
        answer = self.client.post("/v1/completions", body)
        (choice,) = answer["choices"]
        steps, prompt_steps = [], []
        if scored := choice.get("logprobs"):
            rows = zip(scored["tokens"], scored["token_logprobs"], scored["top_logprobs"], strict=True)
            steps = [Step(_id(name), own, {_id(other): top[other] for other in top}) for name, own, top in rows]
        if request.score_prompt:
            for token, row in zip(prompt[1:], choice["prompt_logprobs"][1:], strict=True):
                top = {int(other): entry["logprob"] for other, entry in row.items()}
                prompt_steps.append(Step(token, top[token], top))
        stopped = choice["finish_reason"] == "stop"
        return Turn(
            tokens=token_ids(choice.get("token_ids") or [step.token for step in steps]),
            text=choice["text"],
            stopped=stopped,
            steps=steps,
            prompt_steps=prompt_steps,
            reused=cached_tokens(answer),
        )

    def tokenize(self, prompt: str | Chat) -> Tokens:
        body = {"messages": messages(prompt)} if isinstance(prompt, Chat) else {"prompt": prompt}
        return token_ids(self.client.post("/tokenize", {"model": self.model, **body})["tokens"])


def _id(name: str) -> int:
    return int(name.removeprefix("token_id:"))
