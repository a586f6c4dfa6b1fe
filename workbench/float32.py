"""The A side of an audit: a side's own checkpoint in float32, read a layer at a time."""

from __future__ import annotations

import dataclasses
import os
from contextlib import nullcontext, suppress
from typing import cast

import torch

from workbench.base.errors import UsageError
from workbench.base.files import PathLike, read_json
from workbench.checkpoint.architecture import image_token
from workbench.checkpoint.arithmetic import plain_arithmetic
from workbench.checkpoint.gguf.view import Spelling, is_view
from workbench.checkpoint.locate import at_hand
from workbench.checkpoint.skeleton import stored_generation_config, unknown_type
from workbench.checkpoint.weights import CheckpointWeights, Weights
from workbench.checkpoint.wrapped import wraps
from workbench.config.settings import Config
from workbench.crosschecks.sampled import Sampled
from workbench.crosschecks.texts import logits_of, texts_of
from workbench.engines import images
from workbench.engines.spec import spec_of
from workbench.engines.stepping import depends_on_pass_length
from workbench.engines.task import EngineError, Progress, Task
from workbench.engines.tokens import load_tokenizer, prepare, tokenizer_in
from workbench.formats.on_loading import OnLoading
from workbench.formats.registry import layout_of, stored_layout
from workbench.metrics.findings import SideName
from workbench.metrics.question import quantisation
from workbench.recorder.logprobs import ROOT_MODULE, Best, record_logprobs
from workbench.recorder.tokenizers import Tokenizer, decode, with_pieces
from workbench.reference.errors import NoReferenceError, UnknownModelError
from workbench.reference.model import Reference, checkpoint_of
from workbench.reference.shared_read import SharedRead
from workbench.replay.side import unreplayable
from workbench.runner.pair import record
from workbench.runner.session import LiveSession
from workbench.runner.sides import Side
from workbench.trace.fingerprint import TOP_LOGITS
from workbench.trace.reader import Trace
from workbench.trace.schema import LOGPROBS, TEMPERED, Detail, Outcome
from workbench.trace.spool import Spool

# Where the float32 run would choose another token than the side did, each further token of its own
# text takes a read of all weights. Past this many weights read, the text stops there.
_MOST_READ_FOR_TEXT = 2**32
_FOR_ANY_ENGINE = ("revision", "token", "trust_remote_code")


def require_auditable(side: Side) -> None:
    """Its checkpoint says nothing of a live adapter, and has no names for a port."""
    if side.module is not None and any(map(wraps, side.module.modules())):
        raise UsageError(
            "This model has an adapter that its checkpoint lacks. Save the adapter and audit that "
            "folder as the model, or compare this with its merge."
        )
    if side.module is not None and side.checkpoint:
        kind = read_json(side.checkpoint.folder / "config.json").get("model_type")
        if kind != side.outline()["type"] and not hasattr(side.module, "can_generate"):
            raise UsageError(
                "An audit needs the checkpoint's own module names. For a port, use "
                f"compare('dtype=fp32', port, model={side.checkpoint.name!r})."
            )


def require_own_model(side: Side, named: PathLike | None) -> str | None:
    """An audit is against the side's own checkpoint, so `agree` would say nothing of another one.

    Gives why the name went unused, if it cannot be checked.
    """
    recorded = side.trace.manifest.model if side.trace else None
    own = recorded.checkpoint_digest if recorded else side.checkpoint and side.checkpoint.digest()
    name = None if named is None else os.fspath(named)
    if name is None or side.is_config or not own or name == side.model_name:
        return None
    found = at_hand(name, recorded.revision if recorded else None) or at_hand(name)
    if found is None:
        return f"{name} is not on this machine, so the reference is the side's own checkpoint"
    if found.digest() != own:
        raise UsageError(
            f"This side was made from other weights than those of {name}, and an audit is against "
            f"its own. To hold it against those, compare it with A as dtype=fp32 and that model."
        )
    return None


def float32_run(
    side: Side, trace: Trace, task: Task, device: torch.device
) -> tuple[Side, Trace, SharedRead | None]:
    """It is fed the side's tokens, all in one pass where that gives what decoding would."""
    own, shared = float32_side(side, trace, device)
    if own.trace is not None:
        return own, own.trace, None
    if trace.is_logprobs and not trace.failed:
        engine = _OnRollouts if trace.is_rollouts else _Logprobs
        with LiveSession(engine(own, trace, device), "A") as session:
            return own, session.run(task), None
    if own.module is not None and own.is_reference and task.follow is not None:
        size = sum(weight.numel() for weight in own.module.parameters())
        # In the prompt's own pass, this token would be taken for a part of its image.
        placeholder = image_token(trace.manifest.model.config)
        says_it = any(placeholder in sequence.fed_ids for sequence in trace.manifest.sequences)
        task = dataclasses.replace(
            task,
            one_pass=not (says_it or depends_on_pass_length(own.module)),
            own_text=size * task.new_tokens <= _MOST_READ_FOR_TEXT,
        )
        batch = max((step.streams["decoder"].shape[0] for step in trace.manifest.steps), default=0)
        if not task.one_pass and 0 < batch < len(task.prompts):  # a longer neighbour would rescale
            own = dataclasses.replace(own, config=own.config.replace(batch=batch))
    with plain_arithmetic(device) if own.is_reference else nullcontext():
        return own, record(own, "A", task), shared


@dataclasses.dataclass
class _Absent:
    """An engine that fails to load, for a checkpoint that nothing here can run."""

    why: str
    config: Config = dataclasses.field(default_factory=lambda: Config(dtype="float32"))
    loaded: bool = False
    where: tuple[str | None, int | None] = (None, None)

    def run(self, task: Task, spool: Spool, progress: Progress) -> None:
        raise EngineError(Outcome("failed", "load", self.why))


def _absent(why: str) -> Side:
    with LiveSession(engine := _Absent(why), "A") as session:
        return Side(engine.config, trace=session.run(Task([], 0)))


class _Logprobs:
    """An engine: the float32 model's own best logprobs, on each of a trace's sequences."""

    loaded = True
    where: tuple[str | None, int | None] = (None, None)

    def __init__(self, side: Side, trace: Trace, device: torch.device) -> None:
        self.config, self._side, self._trace, self._device = side.config, side, trace, device

    def run(self, task: Task, spool: Spool, progress: Progress) -> None:
        manifest, best, tokenizer = (
            self._trace.manifest,
            dict[int, list[Best]](),
            self._side.tokenizer,
        )
        assert self._side.module is not None and not isinstance(tokenizer, str)
        for index, _, logits in logits_of(self._side.module, self._device, texts_of(self._trace)):
            values, ids = logits.log_softmax(-1).topk(min(TOP_LOGITS, logits.shape[1]))
            best.setdefault(index, []).extend(
                list(zip(*row)) for row in zip(ids.tolist(), values.tolist())
            )
        led = (
            [[[*s.prompt_ids], []] for s in manifest.sequences] if not callable(tokenizer) else None
        )
        asked = dataclasses.replace(
            task, prompts=[s.prompt for s in manifest.sequences], follow=led
        )
        sequences = []
        for index, own in enumerate(prepare(asked, tokenizer, manifest.model.config)):
            theirs, tops = manifest.sequences[index], [row[0][0] for row in best[index]]
            parts = (n for n, pair in enumerate(zip(tops, theirs.fed_ids), 1) if len({*pair}) > 1)
            free = tuple(tops[: next(parts, None)])  # after that, it was not fed its own tokens
            own = dataclasses.replace(own, prompt_ids=theirs.prompt_ids, fed_ids=theirs.fed_ids)
            own = dataclasses.replace(own, free_ids=free, text=decode(free, tokenizer))
            sequences.append(with_pieces(own, tokenizer))
        spool.note(
            model=dataclasses.replace(manifest.model, generation=None),
            sequences=sequences,
            modules=[ROOT_MODULE],
            effective={"engine": self.config.engine, "dtype": "float32"},
            detail=dataclasses.replace(task.detail(), level=LOGPROBS),
        )
        record_logprobs(spool, sequences, [best[n] for n in sorted(best)], logits.shape[1])


class _OnRollouts(_Logprobs):
    """An engine: the float32 model's logprobs of the tokens that were sampled."""

    def run(self, task: Task, spool: Spool, progress: Progress) -> None:
        assert self._side.module is not None
        file, manifest = Sampled(self._trace), self._trace.manifest
        both = file.under(
            self._side.module, self._device, range(len(file.lengths)), progress=progress
        )
        tempered = file.nearer(both)
        own = both[tempered].where(file.is_scored, 0).split(file.lengths)
        best = [
            [[pair] for pair in zip(sequence.fed_ids, logprobs.tolist())]
            for sequence, logprobs in zip(manifest.sequences, own)
        ]
        effective = {"engine": self.config.engine, "dtype": "float32"}
        spool.note(
            model=manifest.model,
            sequences=manifest.sequences,
            modules=[ROOT_MODULE],
            effective=effective | ({TEMPERED: "applied"} if tempered else {}),
            detail=Detail(LOGPROBS, manifest.detail.new_tokens),
        )
        record_logprobs(spool, manifest.sequences, best, self._trace.logits[0].features or 0)


def reference_for(side: Side, trace: Trace, device: torch.device | None = None) -> Reference:
    """With a checkpoint, a side's live weights are what is being audited, and not the reference."""
    saved = Side(side.config, trace=trace, checkpoint=side.checkpoint)
    source = saved if checkpoint_of(side, trace) else side
    sides: dict[SideName, Side] = {"a": source, "b": source}
    reference = Reference(sides, {"a": trace, "b": trace}, device or torch.device("cpu"))
    reference.require_readable()
    return reference


def float32_side(side: Side, trace: Trace, device: torch.device) -> tuple[Side, SharedRead | None]:
    """It never holds the model, so it fits wherever the side did."""
    folder, ours = checkpoint_of(side, trace), spec_of(side.config).transformers_modules
    config = Config(
        model=side.model_name if folder else None, dtype="float32", layers=side.config.layers
    )
    if side.config.trusts_code and folder and (ours or unknown_type(folder)):
        config = config.replace(args={"trust_remote_code": "true"})
    try:
        reference = reference_for(side, trace, device)
        # A live module is judged on its own weights, and fingerprints are not replayed.
        # Nor can the two share a product where the side's kernels may round their inputs.
        layout = layout_of(quantisation(trace))
        shares = side.module is None and not (
            unreplayable(trace) or (layout and layout.rounds_inputs)
        )
        shared = SharedRead(trace, reference.weights_on("a", device)) if shares else None
        weights: Weights | None = shared
        if folder and isinstance(layout, OnLoading):
            weights = CheckpointWeights(folder, reference.skeleton)
        lazy = reference.model("a", torch.float32, "sdpa", weights=weights, exact=True)
        if lazy.unknown:
            raise NoReferenceError(f"its checkpoint has no weights for {min(lazy.unknown)}")
    except (NoReferenceError, ValueError) as error:
        if isinstance(error, UnknownModelError) and not trace.failed:
            return _absent(f"{error}. {error.next_step}"), None
        if side.trace is not None and folder is None:
            raise UsageError(f"Cannot audit this trace: {error}.") from None
        if side.module is not None and folder is None:
            raise UsageError(f"Cannot audit this module: {error}. Use compare.") from None
        if trace.manifest.model.adapter_digest and not trace.failed:  # no engine stands in for that
            raise UsageError(f"Cannot audit this side: {error}. Compare two sides.") from None
        if trace.is_logprobs and not trace.failed:
            return _absent(str(error)), None
        # The engine may know how to load what we cannot: remote code, another quantisation.
        args = {k: v for k, v in side.config.args.items() if ours or k in _FOR_ANY_ENGINE}
        config = config.replace(model=side.model_name, args=args)
        return Side(config, tokenizer=side.tokenizer, checkpoint=side.checkpoint), None
    if shared is not None:
        shared.attach(lazy.model)
    lazy.model.name_or_path = config.model  # type: ignore[assignment]
    vars(lazy.model)["workbench_adapter"] = reference.adapters["a"]
    if quantisation(trace) and (folder is None or stored_layout(folder)):
        # It computes what the same quantised weights say.
        lazy.model.config.quantization_config = quantisation(trace)  # type: ignore[union-attr]
    # With no checkpoint there are no generation settings to hold the side's against.
    vars(lazy.model)["generation_config"] = folder and stored_generation_config(
        folder, lazy.model.config
    )
    tokenizer = side.tokenizer
    if tokenizer is None and folder and is_view(folder):
        tokenizer = cast(Tokenizer, Spelling(folder))
    elif tokenizer is None and side.config.trusts_code and folder:
        tokenizer = load_tokenizer(str(folder), trust_remote_code=True)
    elif isinstance(tokenizer, str) and any(images.has(s.prompt) for s in trace.manifest.sequences):
        with suppress(UsageError):  # it may be a processor's name
            tokenizer = images.load_processor(tokenizer)
    if tokenizer is None or isinstance(tokenizer, str):
        tokenizer = tokenizer_in(folder) if folder and not tokenizer else load_tokenizer(tokenizer)
    return Side(
        config,
        lazy.model,
        tokenizer=tokenizer,
        is_reference=True,
        checkpoint=side.checkpoint if folder else None,
    ), shared
