"""Make a trace of the activations that another tool saved."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate

import torch

from workbench.base.errors import UsageError, suggest
from workbench.base.files import PathLike
from workbench.base.text import listing, module_name
from workbench.checkpoint.lazy import LazyModel
from workbench.checkpoint.locate import Checkpoint, download
from workbench.checkpoint.outputs import named_head, require_text_checkpoint
from workbench.checkpoint.skeleton import empty_model, load_config, unknown_type
from workbench.checkpoint.weights import CheckpointWeights
from workbench.config.settings import Config
from workbench.engines.stepping import prefill_rows
from workbench.engines.task import Task
from workbench.engines.tokens import load_tokenizer, prepare, tokenizer_in
from workbench.metrics import tolerances as t
from workbench.metrics.divergence import relative_error
from workbench.metrics.dtypes import narrowest_dtype
from workbench.ports.names import Names, expand
from workbench.ports.template import Spot, Template
from workbench.ports.translation import translate
from workbench.recorder.facts import describe_model
from workbench.recorder.tokenizers import with_pieces
from workbench.runner.pair import record
from workbench.runner.sides import Side, TokenizerLike
from workbench.trace.reader import Trace
from workbench.trace.schema import (
    DUMP,
    ROOT,
    Detail,
    Model,
    Sequence,
    Step,
    block_of,
    is_block,
    is_within,
)

_TEMPLATE_TOKENS = 7
_SUFFIX = re.compile(r"(.+?)(?:[.:/_](in|input|out|output))?")
_LOGITS = "logits"
_IDS = re.compile(r"(input_|token_)?ids|(input_)?tokens")


def _template(checkpoint: Checkpoint, ids: tuple[int, ...]) -> Template:
    """The model on the start of a prompt, in float32 and a layer at a time."""
    config = load_config(checkpoint.folder)
    skeleton = empty_model(config)
    weights = CheckpointWeights(checkpoint.folder, skeleton)
    lazy = LazyModel(skeleton, weights, torch.float32, torch.device("cpu"))
    side = Side(Config(), lazy.model, is_reference=True)
    trace = record(side, "the model", Task([list(ids[:_TEMPLATE_TOKENS])], 0))
    if trace.failed:
        raise UsageError(f"The model does not run here ({trace.manifest.outcome.error}).")
    return Template(trace)


def _spots(
    entries: Mapping[str, torch.Tensor], template: Template, names: Names
) -> dict[Spot, str]:
    """An entry has a module's name, or the end of one, and may add `.input` or `.output`."""
    modules = [module for module, io in template.records if io == "out" and module != ROOT]
    known = {module.lower(): module for module in modules} | {_LOGITS: ROOT}
    spelt = [*modules, _LOGITS, *(f"{module}.input" for module in modules)]
    given, found, unknown = expand(names, entries, spelt), dict[Spot, list[str]](), []
    for entry, tensor in entries.items():
        if len(given.get(entry, ())) > 1:
            raise UsageError(f"In names=, {entry!r} has several modules. Split that entry first.")
        for name in given.get(entry, [entry]):
            match = _SUFFIX.fullmatch(name.strip().lower())
            ways = [(name.strip().lower(), "out"), match.groups()] if match else []
            fits = [
                (module, "in" if io in ("in", "input") else "out")
                for own, io in ways
                for key, module in known.items()
                if key == own or (own not in known and key.endswith(f".{own}"))
            ]
            fits = [spot for spot in dict.fromkeys(fits) if spot in template.records]
            if len(fits) == 1 or (fits and ways[0][0] in known):
                found.setdefault(fits[0], []).append(entry)
            elif tensor.is_floating_point():
                unknown.append(entry)
    if unknown:
        raise UsageError(
            f"The model has no one module for {listing(unknown)}. {suggest(unknown[0], modules)} "
            'Map each with names=, as in {"out_*": "model.layers.*"}, or to None to leave it out.'
        )
    for (module, _), own in found.items():
        if len(own) > 1:
            raise UsageError(f"The dump repeats {module_name(module)}: {listing(own)}. Keep one.")
    return {spot: found[spot][0] for spot in template.records if spot in found}


def _require_ids(entries: Mapping[str, torch.Tensor], sequences: list[Sequence]) -> None:
    ids = [token for sequence in sequences for token in sequence.prompt_ids]
    for name, tensor in entries.items():
        is_ids = _IDS.fullmatch(name.lower()) and not tensor.is_floating_point()
        if is_ids and (own := tensor.flatten().tolist()) != ids:
            raise UsageError(
                f"The dump's {name} are {listing(own, 8)}, and the prompts' are {listing(ids, 8)}. "
                "Give the token ids that were run."
            )


def _missing_blocks(spots: Mapping[Spot, str], template: Template) -> list[str]:
    """A block that is left out would have its faults laid at the next one's door. Only the last
    may be, for the norm after it, as in transformers' `hidden_states`.
    """
    blocks = [module for module, io in template.records if io == "out" and is_block(module)]
    has = template.filled(spots)
    stacks = {block_of(block)[0] for block in blocks if (block, "out") in has}
    blocks = [block for block in blocks if block_of(block)[0] in stacks] or blocks
    last = max((n for n, block in enumerate(blocks) if (block, "out") in has), default=len(blocks))
    inside = [n for n, block in enumerate(blocks) if any(is_within(m, block) for m, _ in spots)]
    needed = blocks if (ROOT, "out") in has else blocks[: max([last, *inside]) + 1]
    missing = [block for block in needed if (block, "out") not in has]
    after = list(template.records)
    after = (
        [spot for spot in after[after.index((blocks[-1], "out")) + 1 :] if spot[1] == "out"]
        if blocks
        else []
    )
    if missing and not (missing == blocks[-1:] and after[0] in has and after[0][0] != ROOT):
        raise UsageError(f"The dump lacks the output of {listing(missing)}. Save every block's.")
    return missing


def _rows(tensor: torch.Tensor, lengths: list[int], width: int) -> torch.Tensor | None:
    """`[tokens, width]`, one prompt after the other. Heads may have an axis of their own."""
    grids = [[sum(lengths)], *[[len(lengths), lengths[0]]] * (len(set(lengths)) == 1)]
    shape = [size for size in tensor.shape if size != 1]
    for grid in ([size for size in grid if size != 1] for grid in grids):
        fits = shape[: len(grid)] == grid and tensor.numel() == sum(lengths) * width
        if fits and tensor.is_floating_point() and len(shape) <= len(grid) + 2:
            return tensor.reshape(-1, width).to(torch.float32 if tensor.itemsize == 1 else None)
    return None


def _shaped(
    entries: Mapping[str, torch.Tensor],
    spots: Mapping[Spot, str],
    template: Template,
    lengths: list[int],
) -> dict[str, torch.Tensor]:
    rows, wrong = {}, []
    for spot, entry in spots.items():
        width, tensor = template.width(*spot) or 0, entries[entry]
        if (ROOT, "out") in template.aliases[spot] and template.trace.generates and tensor.ndim > 1:
            tensor = tensor[..., :width] if tensor.shape[-1] < 2 * width else tensor  # padding
        if (own := _rows(tensor, lengths, width)) is not None:
            rows[entry] = own
        elif tensor.is_floating_point():
            wrong.append(f"{entry} is {list(tensor.shape)}, not [{sum(lengths)}, {width}]")
        else:
            wrong.append(f"{entry} holds integers, where bfloat16 needs .view(torch.bfloat16)")
    if wrong:
        raise UsageError(
            f"In the dump, {listing(wrong, 4)}. Save a row for each token of the prompts, with no "
            "padding, and give the token ids that were run."
        )
    return rows


def _require_distinct(
    rows: Mapping[str, torch.Tensor], spots: Mapping[Spot, str], template: Template
) -> None:
    """Runs that have collapsed are all zeros or NaN, and are no slip of the dump's."""
    seen: dict[tuple[torch.Size, float], list[Spot]] = {}
    for spot, entry in spots.items():
        total = rows[entry].double().sum()
        alike = seen.setdefault((rows[entry].shape, float(total)), [])
        for other in alike if bool(total.isfinite() and total != 0) else ():
            if other not in template.aliases[spot] and torch.equal(rows[spots[other]], rows[entry]):
                raise UsageError(
                    f"In the dump, {entry} repeats the values of {spots[other]}. Either a buffer "
                    f"was saved without a copy, or {module_name(spot[0])} did nothing."
                )
        alike.append(spot)


def _require_own_names(
    rows: Mapping[str, torch.Tensor], spots: Mapping[Spot, str], template: Template
) -> None:
    """transformers' `hidden_states` start with the embeddings and end after the final norm."""
    trace, tokens = template.trace, len(template.trace.manifest.sequences[0].prompt_ids)
    outer = [
        s
        for s in template.records
        if s[1] == "out" and (is_block(s[0]) or block_of(s[0])[1] is None)
    ]

    def error(entry: str, spot: Spot) -> float:
        theirs = trace.read_rows(template.records[spot], 0, tokens)
        return float(relative_error(rows[entry][:tokens], theirs).median())

    for spot in (spot for spot in spots if spot in outer and is_block(spot[0])):
        entry = spots[spot]
        errors = {s: error(entry, s) for s in outer if template.width(*s) == template.width(*spot)}
        nearest = min(errors, key=errors.__getitem__)
        if errors[nearest] <= t.GROSS and errors[spot] > t.CANCELS * max(
            errors[nearest], t.PAST_FP32
        ):
            raise UsageError(
                f"In the dump, {entry} holds the output of {nearest[0]}, and not of {spot[0]}. "
                "Name it so with names=, unless that block did nothing."
            )


def _sequences(
    checkpoint: Checkpoint, task: Task, given: TokenizerLike
) -> tuple[Model, list[Sequence]]:
    if kind := unknown_type(checkpoint.folder):
        raise UsageError(f"A dump is held against transformers' model, which has no {kind!r}.")
    require_text_checkpoint(config := load_config(checkpoint.folder))
    if not checkpoint.has_weights:
        download(checkpoint)
    tokenizer = load_tokenizer(os.fspath(given)) if isinstance(given, (str, os.PathLike)) else given
    if given is None:
        tokenizer = tokenizer_in(checkpoint.folder)
    facts = describe_model(checkpoint.name, checkpoint, config.to_dict(), tokenizer)
    facts = replace(facts, output=head[1] if (head := named_head(config)) else "tokens")
    sequences = prepare(task, tokenizer, facts.config, output=facts.output)
    return facts, [with_pieces(sequence, tokenizer) for sequence in sequences]


def imported(
    entries: Mapping[str, torch.Tensor],
    checkpoint: Checkpoint,
    task: Task,
    tokenizer: TokenizerLike,
    names: Names,
    dtype: str,
    out: PathLike | None,
) -> Trace:
    facts, sequences = _sequences(checkpoint, task, tokenizer)
    template = _template(checkpoint, sequences[0].prompt_ids)
    spots, lengths = _spots(entries, template, names), [len(s.prompt_ids) for s in sequences]
    _require_ids(entries, sequences)
    missing = _missing_blocks(spots, template)
    rows = _shaped(entries, spots, template, lengths)
    _require_distinct(rows, spots, template)
    if template.trace.generates:  # an encoder's first tokens depend on the rest
        _require_own_names(rows, spots, template)
    sources = template.answerable(template.filled(spots), spots)
    if dtype == "auto":  # numpy has no bfloat16, so many a dump is wider than its run was
        dtype = narrowest_dtype(
            rows[e] for (m, _), e in spots.items() if block_of(m)[1] is not None
        )
    starts = [0, *accumulate(lengths)]
    steps = [
        Step(
            n,
            n,
            {"decoder": replace(prefill_rows([n], [s.prompt_ids], 0, True), segment=s.segments)},
        )
        for n, s in enumerate(sequences)
    ]
    absent = [f"{name} is not in the dump, and is judged with what follows it" for name in missing]
    run = replace(
        template.trace.manifest,
        model=facts,
        requested={},
        effective={"engine": DUMP, "dtype": dtype},
        environment={},
        labels=tuple(f"partial: {why}" for why in absent),
        detail=Detail(left_out=tuple((why, "Dump its output too.") for why in absent)),
        sequences=tuple(sequences),
        weights={},
        steps=tuple(steps),
    )
    own = {
        module: (entry, "its name" if spots.get((module, io)) else "the tensors around it")
        for (module, io), entry in sources.items()
        if io == "out"
    }

    def read(entry: str, step: int, repeat: int) -> torch.Tensor:
        return rows[entry][starts[step] : starts[step + 1]]

    return translate(template, sources, read, run, own, dtype, out)
