"""SGLang's own route, /generate. Its /v1/completions names a token only by a lossy text."""

from __future__ import annotations

from typing import Any

from workbench.engines.endpoint.client import Client, RefusedError
from workbench.engines.endpoint.replies import field

_SAMPLING = ("temperature", "top_p", "frequency_penalty", "presence_penalty", "repetition_penalty")


def _entry(triple: object) -> dict[str, Any]:
    return {"logprob": field(triple, 0), "id": field(triple, 1)}


def generate(client: Client, body: dict[str, Any]) -> dict[str, Any]:
    """Takes a request of /v1/completions with token ids, and answers as that route would."""
    sampling = {name: body[name] for name in (*_SAMPLING, "logit_bias") if name in body}
    reply = client.call(
        "/generate",
        {
            "input_ids": body["prompt"],
            "sampling_params": {**sampling, "max_new_tokens": body["max_tokens"]},
            "return_logprob": True,
            "top_logprobs_num": body["logprobs"],
            "cache_salt": body["cache_salt"],
        },
    )
    meta = reply.get("meta_info")
    chosen, tops = field(meta, "output_token_logprobs"), field(meta, "output_top_logprobs")
    is_listed = isinstance(tops, list) and all(isinstance(top, list) for top in tops)
    if not (is_listed and isinstance(chosen, list) and len(chosen) == len(tops)):
        raise RefusedError("The server's /generate does not answer as SGLang's does.")
    content = [
        {**_entry(own), "top_logprobs": [*map(_entry, top)]} for own, top in zip(chosen, tops)
    ]
    usage = (
        {name: meta.get(name) for name in ("prompt_tokens", "completion_tokens")} if meta else {}
    )
    choice = {"text": reply.get("text"), "finish_reason": field(meta, "finish_reason", "type")}
    return {
        "choices": [{**choice, "logprobs": {"content": content}}],
        "usage": {
            **usage,
            "prompt_tokens_details": {"cached_tokens": field(meta, "cached_tokens")},
        },
    }
