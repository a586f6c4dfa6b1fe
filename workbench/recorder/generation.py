"""The settings that would steer a model's own `generate`. Capture decodes greedily, with none."""

from __future__ import annotations

from collections.abc import Mapping

from torch import nn

# Each with the value at which it does nothing.
_STEERING: dict[str, object] = {
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("num_beams", "num_beam_groups"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("min_length", "min_new_tokens", "presence_penalty", "frequency_penalty"), 0),
    **dict.fromkeys(("do_sample", "token_healing", "remove_invalid_values"), False),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "sequence_bias", "stop_strings")),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "dola_layers", "eos_token_id")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "watermarking_config")),
    "exponential_decay_length_penalty": None,
}
_SAMPLING: dict[str, object] = {
    **dict.fromkeys(("temperature", "top_p", "typical_p"), 1),
    **dict.fromkeys(("min_p", "epsilon_cutoff", "eta_cutoff"), 0),
    "top_k": 50,
}
QUANTISED_CACHE = ("cache_implementation", "quantized")


def steering(settings: Mapping[str, object]) -> dict[str, object]:
    """Those of a generation config's settings that change which tokens come out."""
    neutral = {**_STEERING, **(_SAMPLING if settings.get("do_sample") else {})}
    found = {k: v for k, v in settings.items() if k in neutral and v not in (None, [], neutral[k])}
    if "eos_token_id" in found:
        ends = found["eos_token_id"]
        found["eos_token_id"] = sorted(set(ends)) if isinstance(ends, (list, tuple)) else [ends]
    return found | dict([QUANTISED_CACHE] if QUANTISED_CACHE in settings.items() else [])


def generation_of(model: nn.Module) -> dict[str, object] | None:
    config = getattr(model, "generation_config", None)
    return steering(config.to_dict()) if config is not None and hasattr(config, "to_dict") else None
