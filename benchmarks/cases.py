"""The accuracy benchmark's cases. Each builds its two sides only when it is run."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import workbench as wb
from benchmarks.faults import FAULTS, Fault
from benchmarks.models import TINY, TRAINED, prompts, variant
from benchmarks.parts import NotApplicableError, split_sums
from workbench.checkpoint.lazy import is_linear
from workbench.metrics.findings import Pattern
from workbench.result import Result
from workbench.runner.sides import Side

# Thresholds may be fitted on these models only. The others are held out.
FIT = ("llama", "gemma2", "mixtral", "smollm2", "pythia")
NEW_TOKENS = 4
_TINY_EACH = 2


@dataclass(frozen=True)
class Built:
    a: Any
    b: Any
    options: dict[str, Any]
    culprit: str | None = None


def is_explained(result: Result, wanted: Pattern) -> bool:
    """Whether the first finding's pattern begins so, with each fraction to within 2%. The code
    of a gap that matters is a pattern too.
    """
    if any(wanted == (gap.code,) for gap in result.gaps if gap.matters):
        return True
    found = result.findings[0].pattern if result.findings else ()
    return len(found) >= len(wanted) and all(
        math.isclose(x, y, rel_tol=0.02) if type(x) is type(y) is float else x == y
        for x, y in zip(found, wanted)
    )


@dataclass(frozen=True)
class Case:
    name: str
    model: str
    build: Callable[[], Built]
    kind: str | None = None  # None for a healthy pair
    pattern: Pattern = ()  # see `is_explained`
    heavy: bool = False  # a trained model, or worker processes
    logic: bool = False  # of `kinds`: the plain rules and fingerprints are not scored on it

    @property
    def held_out(self) -> bool:
        return self.model not in FIT and not self.logic


def sound_in(model: str, dtype: str, attention: str | None) -> bool:
    """pythia-160m really is broken in bfloat16, and in float16 with eager attention."""
    if model == "gemma2":
        return attention != "sdpa"
    return model != "pythia" or dtype == "float32" or (dtype, attention) == ("float16", "sdpa")


def _planted(fault: Fault, model: str, dtype: str, seed: int) -> Built:
    chance = random.Random(seed)
    b = variant(model, dtype, "eager")
    culprit = fault.plant(b, chance.randrange(b.config.num_hidden_layers - 1))
    a = variant(model, chance.choice(["float32", dtype]), "eager")
    options = {"prompts": prompts(model, seed), "repeats": 1 + 2 * (fault.kind == "nondeterminism")}
    return Built(a, b, options, culprit)


_UNEVEN = {"flan-t5": {"d_kv": 12}}  # its attention is narrower than the model
_FAMILIES = {"smollm2": "llama", "pythia": "gpt_neox", "gpt2": "gpt2", "flan-t5": "t5"}


def _applies(fault: Fault, model: str) -> bool:
    """Tried on a tiny model of the same family, so that listing cases downloads nothing."""
    from benchmarks.tiny import tiny_model

    if fault.name == "running_sum_in_16_bits":
        return model in ("smollm2", "gpt2")
    twin = (
        variant(model) if model in TINY else tiny_model(_FAMILIES[model], **_UNEVEN.get(model, {}))
    )
    try:
        fault.plant(twin, 0)
    except NotApplicableError:
        return False
    return True


def _doubled_bos(model: str) -> Built:
    ids, side = [1, *prompts(model)[0]], variant(model)
    a, b = (wb.capture(side, prompts=[p], new_tokens=NEW_TOKENS) for p in (ids, [1, *ids]))
    return Built(a, b, {})


def fault_cases(seed: int) -> Iterator[Case]:
    """Each fault in two tiny models, and every other one in a trained model too."""
    chance = random.Random(seed)
    for number, fault in enumerate(FAULTS.values()):
        in_trained = (number + seed) % 2 or fault.name == "running_sum_in_16_bits"
        for pool, each in ((TINY, _TINY_EACH), (TRAINED, int(in_trained))):
            chosen = 0
            for model in chance.sample(list(pool), len(pool)):
                dtypes = [d for d in fault.dtypes if sound_in(model, d, "eager")]
                if chosen < each and dtypes and _applies(fault, model):
                    chosen += 1
                    dtype = chance.choice(dtypes)
                    build = partial(_planted, fault, model, dtype, chance.randrange(2**30))
                    name = f"{fault.name}/{model}/{dtype}"
                    yield Case(name, model, build, fault.kind, fault.pattern, model in TRAINED)
    for model in ("llama", "qwen3"):
        yield Case(
            f"doubled_bos/{model}", model, partial(_doubled_bos, model), "inputs", ("doubled_bos",)
        )


def _healthy_side(model: str, dtype: str, attention: str | None, extra: str = "") -> Side:
    module = variant(model, dtype, attention)
    if extra == "reordered":
        for linear in filter(is_linear, module.modules()):
            split_sums(linear, max(16, min(linear.weight.shape) // 4), torch.float32)
        return Side(wb.Config(), module)
    return Side(wb.Config.parse(extra) if extra else wb.Config(), module)


def _healthy(model: str, a: tuple[Any, ...], b: tuple[Any, ...], seed: int) -> Built:
    sides = [_healthy_side(model, *side) for side in (a, b)]
    return Built(*sides, {"prompts": prompts(model, seed)})


def healthy_cases(seed: int) -> Iterator[Case]:
    chance = random.Random(seed)
    for model in [*TINY, *TRAINED]:
        usual = "eager" if model == "gemma2" else "sdpa"
        dtypes = [d for d in ("float32", "float16", "bfloat16") if sound_in(model, d, usual)]
        pairs: list[tuple[tuple[Any, ...], tuple[Any, ...]]] = []
        pairs += [((x, usual), (y, usual)) for i, x in enumerate(dtypes) for y in dtypes[i + 1 :]]
        pairs += [((d, "sdpa"), (d, "eager")) for d in dtypes]
        extras = ["batch=1", "cache=off", "reordered"]
        # pythia's keys pass 448, the largest fp8 value, so an unscaled cache really harms it.
        extras += [] if model in ("pythia", "t5", "flan-t5") else ["kv_cache_dtype=fp8"]
        for extra in extras:
            for dtype in chance.sample(dtypes, 1):
                pairs.append(((dtype, usual), (dtype, usual, extra)))
        for a, b in pairs:
            if sound_in(model, *a[:2]) and sound_in(model, *b[:2]):
                name = f"healthy/{model}/{','.join(a)}/{','.join(b)}"
                build = partial(_healthy, model, a, b, chance.randrange(2**30))
                yield Case(name, model, build, heavy=model in TRAINED)
