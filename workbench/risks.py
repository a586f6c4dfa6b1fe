"""From one run, what another dtype or another GPU would put at risk. There is no verdict."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import pandas as pd
import torch

from workbench.api import capture
from workbench.base.errors import UsageError
from workbench.checkpoint.architecture import dimension
from workbench.explain.forecast import forecast
from workbench.metrics.dtypes import limits
from workbench.reference.errors import NoReferenceError
from workbench.reference.model import Reference
from workbench.runner.pair import whole_number
from workbench.runner.sides import SideLike, read_sides
from workbench.search.what_if import layers_at_risk

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from workbench.options import CaptureOptions


def fp16_overflows(side: SideLike, **options: Unpack[CaptureOptions]) -> pd.DataFrame:
    """From a bfloat16 or float32 run alone, the modules whose values would not fit in float16.

    `side` is a trace, or anything that `capture` takes, with its options. `operation` is what
    overflows: the module's output, its weight, or an operation inside it. `attention` is "eager"
    where a fused attention kernel avoids the overflow, and "any" otherwise, whichever back end
    the side ran.

    Whatever could not be looked at has a row with no module, and the reason in `not_seen`. So an
    empty table means that nothing overflows on these prompts.
    """
    options.setdefault("level", "full")
    trace = capture(side, **options)
    if trace.failed:
        raise UsageError(
            f"The run failed ({trace.manifest.outcome.error}). Use one that completes."
        )
    (source,) = read_sides([side], options.get("model"), options.get("tokenizer"))
    found = forecast(source, trace)
    rows = [
        {
            **dataclasses.asdict(overflow),
            "layer": trace.modules[overflow.module].layer
            if overflow.module in trace.modules
            else None,
            "times_limit": overflow.max_abs / limits("float16").max,
        }
        for overflow in found.overflows
    ]
    columns = ["module", "layer", "max_abs", "times_limit", "operation", "attention", "source"]
    rows += [{"not_seen": sentence} for sentence in found.unseen]
    return pd.DataFrame(rows, columns=columns + ["not_seen"] * bool(found.unseen))


def what_if(
    side: SideLike, *, sms: int, tp: int = 1, **options: Unpack[CaptureOptions]
) -> pd.DataFrame:
    """An emulation: redo each quantised linear, on its recorded inputs, with its sum split as a GPU
    with `sms` multiprocessors would split it at this `tp`. The layers most at risk come first.

    `side` is a trace, or anything that `capture` takes, with its options. An A10 has 72 SMs and an
    A100 has 108.
    """
    sms, tp = whole_number("sms", sms, 1), whole_number("tp", tp, 1)
    trace = capture(side, **options)
    if not trace.failed and trace.manifest.detail.level != "full":
        raise UsageError("The what-if needs each linear's inputs. Capture with --level full.")
    if (heads := dimension(trace.manifest.model.config, "heads") or tp) % tp:
        raise UsageError(f"tp={tp} does not divide the model's {heads} attention heads.")
    (source,) = read_sides([trace], options.get("model"))
    try:
        both = Reference({"a": source, "b": source}, {"a": trace, "b": trace}, torch.device("cpu"))
        both.require_readable()
    except NoReferenceError as error:
        raise UsageError(f"The what-if needs the checkpoint: {error}.") from None
    risks = layers_at_risk(both, sms, tp)
    if not risks:
        cause = trace.manifest.outcome.error or "the run has no GPTQ linear"
        raise UsageError(f"There is nothing to emulate: {cause}. Use a run of a GPTQ checkpoint.")
    return pd.DataFrame(map(dataclasses.asdict, risks))
