"""The A side of an audit: a side's own checkpoint in float32, read a layer at a time."""

from __future__ import annotations

import torch

from workbench.base.errors import UsageError
from workbench.checkpoint.skeleton import stored_generation_config
from workbench.config.settings import Config
from workbench.engines.tokens import load_tokenizer
from workbench.metrics.question import quantisation
from workbench.replay.reference import NoReferenceError, Reference, checkpoint_of
from workbench.runner.sides import Side
from workbench.trace.reader import Trace


def float32_side(side: Side, trace: Trace, device: torch.device) -> Side:
    """It runs in this process and never holds the model, so it fits wherever the side did."""
    folder = checkpoint_of(side, trace)
    config = Config(
        model=side.model_name if folder else None, dtype="float32", layers=side.config.layers
    )
    # With a checkpoint, the live weights are what is being audited, not the reference.
    source = Side(config, trace=trace, checkpoint=side.checkpoint) if folder else side
    try:
        reference = Reference({"a": source, "b": source}, {"a": trace, "b": trace}, device)
        reference.require_readable()
        lazy = reference.model("a", torch.float32, "sdpa")
        if lazy.unknown:
            raise NoReferenceError(f"its checkpoint has no weights for {min(lazy.unknown)}")
    except (NoReferenceError, ValueError) as error:
        if side.trace is not None and folder is None:
            raise UsageError(f"Cannot audit this trace: {error}.") from None
        if side.module is not None and folder is None:
            raise UsageError(f"Cannot audit this module: {error}. Use compare.") from None
        # The engine may know how to load what we cannot: remote code, another quantisation.
        args = side.config.args
        config = config.replace(model=side.model_name, args=args)
        return Side(config, tokenizer=side.tokenizer, checkpoint=side.checkpoint)
    lazy.model.name_or_path = config.model  # type: ignore[assignment]
    if quantisation(trace):  # it computes what the same quantised weights say
        lazy.model.config.quantization_config = quantisation(trace)  # type: ignore[union-attr]
    # With no checkpoint there are no generation settings to hold the side's against.
    vars(lazy.model)["generation_config"] = folder and stored_generation_config(
        folder, lazy.model.config
    )
    tokenizer = side.tokenizer
    if tokenizer is None or isinstance(tokenizer, str):
        tokenizer = load_tokenizer(tokenizer or (str(folder) if folder else None))
    return Side(
        config,
        lazy.model,
        tokenizer=tokenizer,
        is_reference=True,
        checkpoint=side.checkpoint if folder else None,
    )
