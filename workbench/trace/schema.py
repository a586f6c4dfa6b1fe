"""The manifest of a trace, as frozen dataclasses. Workers import this: standard library only.

Released fields are never renamed or given another meaning. A new field needs a default.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Container
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from workbench.config.prompts import Prompt
else:
    Prompt = Any  # msgspec cannot decode a union of lists; `check_prompts` tests one before a run

FORMAT = "numerics-workbench-trace"
VERSION = 2
MANIFEST = "manifest.json"
CHUNK_BYTES = 32 * 2**20
ROOT = ""  # the root module's name; its first output holds the logits
TOP = "top"  # the root's slot for the best logits, at the fingerprint level
LOGPROBS = "logprobs"  # the level of a run with no hooks: only the best logprobs are known
ROLLOUTS = "rollouts"  # the engine of a trace that has only the sampled tokens' logprobs
TEMPERED = "temperature"  # an effective setting: its logprobs were taken after that
OPERANDS = "operands"  # an effective setting: the narrower dtype in which products take theirs
SUMS = "sums"  # and that in which they may add up their terms
PRIMARY = "0"  # the slot of a module's first tensor, in or out
EXAMPLE = "module"  # the name of a module that ran on example tensors
PORT, DUMP = "port", "dump"  # the engine of a run that was put into the model's names

BASE_LAYER = "base_layer"  # PEFT's name for the module inside its own
UNRELATED = 1e30  # an `unhooked_error` that is no number, such as that of a NaN
TRAINING_MODE = "training mode"  # an override: dropout was on, and capture switched it off

Phase = Literal["prefill", "decode"]
# What the root gives: logits of the next token, or of labels; scores that stand each for itself;
# hidden states; or one module's output on example tensors.
Output = Literal["tokens", "labels", "scores", "vectors", "example"]

ITEM_BYTES = {
    **dict.fromkeys(("bool", "uint8", "int8", "float8_e4m3fn", "float8_e5m2"), 1),
    **dict.fromkeys(("float16", "bfloat16", "int16"), 2),
    **dict.fromkeys(("float32", "int32"), 4),
    **dict.fromkeys(("float64", "int64"), 8),
}
SAFETENSORS_DTYPES = {
    "bool": "BOOL",
    "uint8": "U8",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "bfloat16": "BF16",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
}


@cache
def block_of(name: str) -> tuple[str | None, int | None]:
    """`model.layers.3.mlp` is in stack `model.layers`, layer 3."""
    match = re.match(r"(.*?)(?:^|\.)(\d+)(?:\.|$)", name)
    return (match.group(1), int(match.group(2))) if match else (None, None)


def is_block(name: str) -> bool:
    return name == "{}.{}".format(*block_of(name))


def in_any_layer(name: str) -> str:
    """`model.layers.3.mlp` becomes `model.layers.*.mlp`."""
    stack, layer = block_of(name)
    return name.replace(f"{stack}.{layer}", f"{stack}.*", 1)


def without_adapters(names: Collection[str]) -> list[str]:
    """The modules that are the model's own. PEFT keeps an adapter's in float32 beside them, and
    there are more of those.
    """
    wrappers = tuple(n.removesuffix(BASE_LAYER) for n in names if n.endswith(f".{BASE_LAYER}"))
    return [name for name in names if BASE_LAYER in name or not name.startswith(wrappers)]


def is_within(name: str, outer: str) -> bool:
    """Whether a module is `outer`, or lies inside it."""
    return outer in (ROOT, name) or name.startswith(f"{outer}.")


def enclosing(name: str, among: Container[str]) -> str | None:
    """The nearest module around this one that is `among` those given."""
    while name != ROOT:
        name = name.rpartition(".")[0]
        if name in among:
            return name
    return None


def chunk_name(rank: int, index: int) -> str:
    return f"rank{rank}/{index:06d}.safetensors"


@dataclass(frozen=True)
class Rows:
    """The tokens of one stream in one step. Each list is the `shape` grid, row by row."""

    shape: tuple[int, ...]
    prompt: tuple[int, ...]
    position: tuple[int, ...]
    token: tuple[int, ...]
    padding: tuple[bool, ...]
    phase: tuple[Phase, ...]
    segment: tuple[int, ...] = ()  # token types, where a prompt is a pair of texts

    def columns(self, start: int, stop: int) -> Rows:
        cells = [n for n in range(len(self.token)) if start <= n % self.shape[-1] < stop]
        lists: Any = (self.prompt, self.position, self.token, self.padding, self.phase)
        kept: Any = [tuple(values[n] for n in cells) for values in lists]
        return Rows((*self.shape[:-1], stop - start), *kept)


@dataclass(frozen=True)
class Step:
    """One forward pass. Steps of one `batch` share a KV cache."""

    index: int
    batch: int
    streams: dict[str, Rows]


@dataclass(frozen=True)
class Shard:
    """This rank holds piece `index` of `count` along `axis`."""

    axis: int
    index: int
    count: int
    segments: tuple[int, ...] = ()  # local sizes of a fused tensor's parts, each split alone


@dataclass(frozen=True)
class Record:
    """One tensor that went into or came out of one call of a module."""

    module: str
    call: int
    io: Literal["in", "out"]
    slot: str
    step: int
    order: int
    parent: str | None  # the module that made the call
    dtype: str
    shape: tuple[int, ...]
    data: int  # its key in the chunks; records with the same rank and key are aliases
    chunks: tuple[int, ...]
    stream: str | None = None  # None: the tensor has no token axes
    axes: tuple[int, ...] = ()
    shard: Shard | None = None
    rank: int = 0
    run: int = 0
    window: tuple[int, int] | None = None  # only these columns of the token grid were kept
    form: Literal["values", "fingerprint", "top_logits"] = "values"
    features: int | None = None  # where it is not values: this rank's width, and the dtype
    source_dtype: str | None = None
    pack: tuple[int, int] | None = None  # stored with others of its size: the first key; how many

    @property
    def ran_in(self) -> str:
        """The dtype that the model's own tensor had."""
        return self.source_dtype or self.dtype

    @property
    def key(self) -> tuple[int, str, int, str, str]:
        return (self.step, self.module, self.call, self.io, self.slot)

    @property
    def place(self) -> tuple[str, int, str, str]:
        return (self.module, self.call, self.io, self.slot)

    @property
    def stored(self) -> tuple[int, int]:
        """The same for records that are aliases."""
        return (self.rank, self.data)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def on_patches(self) -> bool:
        """Whether its `axes` hold the patches of an image, which are no stream's tokens."""
        return self.stream is None and bool(self.axes)

    @property
    def is_choice(self) -> bool:
        """Integers with an axis beyond the tokens: the experts that each token was sent to."""
        beyond = self.stream is not None and len(self.shape) > len(self.axes)
        return beyond and not self.is_float and (self.io, self.slot) != ("in", PRIMARY)

    @property
    def owner(self) -> str | None:
        """The module whose work produced this value: an input is the caller's doing."""
        return self.module if self.io == "out" else self.parent


@dataclass(frozen=True)
class Table:
    """One rank's records, as they are stored. Decode steps repeat one another, so what records
    share is written once, as a template, and each has only a cell in five columns.
    """

    templates: list[Record] = field(default_factory=list)
    pieces: list[tuple[int, int, int]] = field(default_factory=list)  # first key, tensors, chunk
    template: list[int] = field(default_factory=list)
    step: list[int] = field(default_factory=list)
    run: list[int] = field(default_factory=list)
    order: list[int] = field(default_factory=list)
    data: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Module:
    name: str
    type: str
    engine_name: str
    parent: str | None = None
    stack: str | None = None  # the list of blocks that holds it
    layer: int | None = None
    leaf: bool = True
    device: str | None = None
    kernel: str | None = None
    replayable: bool = True  # False: its work depends on something that was not recorded
    expert_ranks: tuple[int, ...] = ()  # under expert parallelism, the rank of each expert
    matched_by: str | None = None  # of a port or a dump: how `engine_name` was found to be this


@dataclass(frozen=True)
class Sketch:
    """A few fixed projections of one weight: enough to tell whether it changed."""

    dtype: str
    shape: tuple[int, ...]
    values: tuple[float, ...] | None = None  # None: the weight holds inf or NaN
    buffer: bool = False


@dataclass(frozen=True)
class Sequence:
    """One prompt and what followed it."""

    prompt: Prompt  # as the user gave it
    own_ids: tuple[int, ...]  # as this side tokenises it
    prompt_ids: tuple[int, ...]  # as it was fed
    fed_ids: tuple[int, ...] = ()  # the continuation; all but the last token were fed
    free_ids: tuple[int, ...] = ()  # the continuation that this side chooses when left alone
    text: str | None = None  # `free_ids`, decoded
    surprise: float | None = None  # stored under this name; read it as `unhooked_deficit`
    # After a run without hooks: the worst token's relative error between its logits and ours.
    unhooked_error: float | None = None
    text_lost: str | None = None  # what of the prompt did not survive the tokenizer
    pieces: tuple[str, ...] = ()  # the text of each of `prompt_ids`, then of each of `fed_ids`
    conditions: tuple[str, ...] = ()  # the serving conditions that this request really met
    drafts: tuple[tuple[int, int, bool], ...] = ()  # under speculation: position, token, accepted
    # Set where a server did not give `own_ids`: how many tokens it made, or 0 if that is unknown.
    own_count: int | None = None
    segments: tuple[int, ...] = ()  # of a pair of texts: the token type of each of `prompt_ids`
    # Of a rollout: its line in the file, those of `fed_ids` that were not sampled, and how it was.
    line: int | None = None
    unscored: tuple[int, ...] = ()
    temperature: float | None = None

    @property
    def unhooked_deficit(self) -> float | None:
        """How far, at worst, the captured logit of a token that a run without hooks chose lies
        below the best one.
        """
        return self.surprise


@dataclass(frozen=True)
class Model:
    name: str | None = None
    type: str | None = None
    revision: str | None = None
    config: dict[str, Any] = field(default_factory=dict)
    checkpoint_digest: str | None = None
    tokenizer_digest: str | None = None
    missing_weights: tuple[str, ...] = ()
    live: bool = False
    unread_weights: tuple[str, ...] = ()  # in the checkpoint, and not loaded
    generation: dict[str, Any] | None = None  # what would steer its `generate`; None: not known
    adapter: str | None = None  # the name of the LoRA adapter that it ran with
    adapter_revision: str | None = None
    adapter_digest: str | None = None
    output: Output = "tokens"


@dataclass(frozen=True)
class Operation:
    """One torch operation inside a module."""

    module: str
    step: int
    name: str
    dtype: str
    shape: tuple[int, ...]
    max_abs: float  # of its finite results
    nonfinite: int
    source: str  # file:line
    code: str
    born: bool = False  # its inputs were finite and its result is not
    true_max_abs: float | None = None  # where `born`: redone in float64, if that is finite


@dataclass(frozen=True)
class Outcome:
    status: Literal["ok", "failed"] = "ok"
    stage: Literal["load", "runtime"] | None = None
    error: str | None = None
    traceback: str | None = None
    module: str | None = None
    step: int | None = None
    rank: int | None = None
    exception: str | None = None  # the name of its type, or how the process ended


@dataclass(frozen=True)
class Detail:
    level: str = "full"  # "fingerprint"; "logits": only the root's output was kept; or LOGPROBS
    new_tokens: int = 0
    followed: bool = False
    repeats: int = 1
    filters: dict[str, Any] = field(default_factory=dict)
    projection_seed: int | None = None
    overrides: dict[str, str] = field(default_factory=dict)  # what capture had to change
    unapplied: dict[str, str] = field(default_factory=dict)  # settings with no effect, and why
    interventions: dict[str, tuple[str, ...]] = field(default_factory=dict)
    gaps: tuple[tuple[str, str, str], ...] = ()  # that the engine met: what, why and the next step
    left_out: tuple[tuple[str, str], ...] = ()  # what is not recorded, and what would record it
    compiled: bool = False  # of compiled code, only the matmuls were recorded
    # In tokens, as the engine tells them: the longest `context`, and where else it cuts a text.
    limits: dict[str, int] = field(default_factory=dict)
    next_step: str | None = None  # after logprobs: what would record its modules


@dataclass(frozen=True)
class Manifest:
    format: str
    version: int
    outcome: Outcome
    created_by: str = ""
    model: Model = field(default_factory=Model)
    requested: dict[str, str] = field(default_factory=dict)
    effective: dict[str, str] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    detail: Detail = field(default_factory=Detail)
    labels: tuple[str, ...] = ()
    ranks: int = 1
    sequences: tuple[Sequence, ...] = ()
    modules: tuple[Module, ...] = ()
    weights: dict[str, Sketch] = field(default_factory=dict)
    operations: tuple[Operation, ...] = ()
    steps: tuple[Step, ...] = ()
    tensors: tuple[Record, ...] = ()

    @property
    def prompts(self) -> list[Prompt]:
        """As they were given. A trace of logprobs has each once for each set of conditions."""
        every = [sequence.prompt for sequence in self.sequences]
        if self.detail.level != LOGPROBS:
            return every
        return list({repr(prompt): prompt for prompt in every}.values())
