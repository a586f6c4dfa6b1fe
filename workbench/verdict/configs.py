"""Find the keys in which two sides' model configs differ, where that could change an output."""

from __future__ import annotations

import copy
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from torch import nn

from workbench.checkpoint.architecture import dimension
from workbench.checkpoint.skeleton import keep_first_layers
from workbench.config.engines import DEFAULT
from workbench.reference.code import as_in_a_trace
from workbench.reference.model import Reference
from workbench.trace.reader import Trace

# A key counts unless it is listed here, so that an unknown one is never taken for harmless.
_NO_EFFECT = re.compile(
    r"""_.* | architectures | auto_map | model_type | transformers_version  # bookkeeping
    | id2label | label2id | problem_type | task_specific_params | finetuning_task | tokenizer_class
    | return_dict | output_\w+s | use_cache | chunk_size_feed_forward  # the same values, otherwise
    | init(ializer)?_(range|std|factor) | \w*(dropout|pdrop|layerdrop)\w* | \w+_loss_(coef|alpha)
    | gradient_checkpointing | pretraining_tp  # these and the line above act only in training
    # The rest are judged elsewhere: as settings, generation settings, token ids or weights.
    | dtype | torch_dtype | quantization_config | (bos|eos|pad)_token_id | tie_word_embeddings
    | vocab_size | intermediate_size""",
    re.VERBOSE,
)
# These act as a config is loaded, through rope_type, layer_types and the window.
_SET_OTHERS = ("type", "max_window_layers", "use_sliding_window")
_SHARED_CODE = ("cache_utils", "masking_utils", "modeling_rope_utils")


@dataclass(frozen=True)
class Difference:
    key: str  # with dots for nesting
    a: object
    b: object


def has_no_effect(key: str) -> bool:
    return bool(_NO_EFFECT.fullmatch(key))


def config_differences(a: Trace, b: Trace, model: nn.Module | None) -> list[Difference]:
    """`model` is the reference, if there is one. Its code shows which extra keys are read."""
    releases = {trace.manifest.environment.get(DEFAULT) for trace in (a, b)}
    configs = [trace.manifest.model.config for trace in (a, b)]
    if a.is_translated or b.is_translated or not all(configs):
        return []

    def counts_alone(key: str) -> bool:
        """Of a key that only one side has. Each release adds and renames keys."""
        return len(releases) == 1 and (model is None or _is_read(key, model))

    return list(_walk(configs[0], configs[1], counts_alone))


def overridden_keys(reference: Reference) -> list[Difference]:
    """From the checkpoint's value to the one that the reference took over from a side. To keep
    only the first layers is no override, unless an argument of the engine's did that.
    """
    if reference.code.configs is None:
        return []
    stored, taken = copy.deepcopy(reference.code.configs[0]), reference.code.configs[1].to_dict()
    kept, total = (dimension(config, "layers") for config in (taken, stored.to_dict()))
    asked = reference.traces["b"].manifest.requested
    is_cut = "layers" in asked or not any(key.startswith("arg.") for key in asked)
    keep_first_layers(stored, kept if is_cut and kept and total and kept < total else None)
    counts_alone = partial(_is_read, model=reference.skeleton)
    return list(_walk(as_in_a_trace(stored.to_dict()), as_in_a_trace(taken), counts_alone))


def _walk(
    one: Mapping[str, object],
    two: Mapping[str, object],
    counts_alone: Callable[[str], bool],
    at: str = "",
) -> Iterator[Difference]:
    for key in {**one, **two}:
        x, y = one.get(key), two.get(key)
        if x == y or has_no_effect(key) or key in _SET_OTHERS:
            continue
        if isinstance(x, dict) and isinstance(y, dict):
            yield from _walk(x, y, counts_alone, f"{at}{key}.")
        elif (key in one and key in two) or counts_alone(key):
            yield Difference(at + key, x, y)


def _is_read(key: str, model: nn.Module) -> bool:
    """Whether the model's code, or the code that all models share, mentions a key."""
    homes = {type(module).__module__ for module in model.modules()}
    homes |= {f"{DEFAULT}.{name}" for name in _SHARED_CODE}
    try:
        sources = [inspect.getsource(sys.modules[home]) for home in homes & sys.modules.keys()]
    except (OSError, TypeError):  # a class from a notebook has no file, and may read anything
        return True
    return any(re.search(rf"[.\"']{re.escape(key)}\b", source) for source in sources)
