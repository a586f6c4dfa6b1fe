"""`Config`: one way of running a model. Values are normalised once, when it is built."""

from __future__ import annotations

import dataclasses
import difflib
import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from workbench.base.errors import UsageError, suggest
from workbench.config.address import read_address
from workbench.config.conditions import CONDITIONS, SLEEP, UPTIME, in_order
from workbench.config.engines import DEFAULT, ENGINES, FOLDERS, SERVER, SERVING
from workbench.config.pairs import decoded, join_pairs, split_pairs
from workbench.config.paste.cleaning import clean
from workbench.config.paste.reading import GAP, read_paste


def _spellings(**names: str) -> dict[str, str]:
    return {word: name for name, words in names.items() for word in [*words.split(), name]}


_ENGINES = {"hf": DEFAULT, **{word: n for n in ENGINES for word in (FOLDERS.get(n, n), n)}}
_DTYPES = _spellings(float16="fp16 half f16", bfloat16="bf16", float32="fp32 float f32", auto="")
_KERNELS = _spellings(
    marlin="gptq_marlin",
    exllama="exllama_v2 exllamav2 gptq_exllama gptq_exllama_v2",
)
_SWITCH = _spellings(on="true yes 1", off="false no 0")
ATTENTION = ("eager", "sdpa", "flex_attention", *(f"flash_attention_{n}" for n in (2, 3, 4)))
_DEVICES = ("auto", "cpu", "cuda", "balanced", "sequential", "lazy")
_OF_A_SERVER = ("model", "endpoint", "dtype", "kv_cache_dtype")
COMPILED, OFF = "on", "off"  # of compile=, which also takes the name of a back end
_OLDEST_RELEASE = (4, 38)
_NAME = re.compile(r"[A-Za-z_][\w.-]*")
_PREFIXES = {"env.": "env", "arg.": "args", GAP: "unapplied"}


def _choice(key: str, value: object, words: Mapping[str, str]) -> str:
    word = str(value).lower().removeprefix("torch.")
    if word not in words:
        raise UsageError(f"Unknown {key} {str(value)!r}. {suggest(word, words)}")
    return words[word]


def _count(key: str, value: object) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", str(value)) or int(str(value)) < 1:
        raise UsageError(f"{key}={value} is not a whole number from 1 up. Write, say, {key}=2.")
    return int(str(value))


def _text(key: str, value: object) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    if not text.strip() or "\0" in text:
        raise UsageError(f"{key}= has no usable value. Give one, or leave the pair out.")
    return text


def _word(key: str, value: object) -> str:
    word = _text(key, value).lower()
    if not re.fullmatch(r"[\w./|@:-]+", word):
        raise UsageError(f"{key}={value} is not a name. Separate pairs with commas: a=1,b=2.")
    return word


def _device(key: str, value: object) -> str:
    word = _word(key, value)
    if word not in _DEVICES and not re.fullmatch(r"cuda:[0-9]+", word):
        raise UsageError(f"Unknown device {word!r}. {suggest(word, (*_DEVICES, 'cuda:0'))}")
    return word


def _release(key: str, value: object) -> str:
    """It goes to pip, so it can be nothing but a number."""
    found = re.fullmatch(r"[=v]?(([0-9]{1,2})\.([0-9]{1,3})(\.[0-9]{1,3})?)", str(value).lower())
    if found is None:
        raise UsageError(f"{key}={value} is not a release. Write, say, {key}=4.42.4.")
    if (int(found[2]), int(found[3])) < _OLDEST_RELEASE:
        raise UsageError(f"{key}={value} is too old. Releases from 4.38 on can be a side.")
    return found[1] if found[4] else f"{found[1]}.0"


def _modules(key: str, value: Any) -> tuple[str, ...]:
    names = value.split("+") if isinstance(value, str) else value
    return tuple(_text(key, name).strip() for name in names)


def _conditions(key: str, value: object) -> tuple[str, ...]:
    known = {name: name for name in (*CONDITIONS, UPTIME, SLEEP)}
    return in_order(
        [_choice("condition", n.replace("-", "_"), known) for n in _modules(key, value)]
    )


_READERS: dict[str, Callable[[str, Any], object]] = {
    "model": _text,
    "endpoint": read_address,
    "lora": _text,
    "engine": lambda key, value: _choice(key, value, _ENGINES),
    "dtype": lambda key, value: _choice(key, value, _DTYPES),
    "tp": _count,
    "kernel": lambda key, value: _KERNELS.get(_word(key, value), _word(key, value)),
    "attention": _word,
    "kv_cache_dtype": _text,
    "device": _device,
    "python": _text,
    "build": _text,
    "transformers": _release,
    "image": _text,
    "layers": _count,
    "batch": _count,
    "cache": lambda key, value: _choice(key, value, _SWITCH) == "on",
    "keep_fp32": _modules,
    "compile": lambda key, value: _SWITCH.get(_word(key, value), _word(key, value)),
    "uncompiled": _modules,
    "cuda_graphs": lambda key, value: _choice(key, value, _SWITCH) == "on",
    "conditions": _conditions,
}


def _strings(prefix: str, items: Mapping[str, object]) -> dict[str, str]:
    texts = {k: v if isinstance(v, str) else json.dumps(v, default=str) for k, v in items.items()}
    for name, text in texts.items():
        if not _NAME.fullmatch(name) or "\0" in text:
            raise UsageError(f"Cannot use {prefix + name!r}. Write {prefix}NAME=VALUE.")
    return texts


@dataclass(frozen=True)
class Config:
    """One way to run a model: see docs/compare-two-runs.md. `str(config)` parses back."""

    model: str | None = None
    engine: str = DEFAULT
    dtype: str = "auto"
    tp: int = 1
    kernel: str | None = None
    attention: str | None = None
    kv_cache_dtype: str | None = None
    device: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    args: Mapping[str, str] = field(default_factory=dict)
    python: str | None = None
    layers: int | None = None
    batch: int | None = None
    cache: bool = True
    keep_fp32: tuple[str, ...] = ()
    # Of a paste: what was left out, and the text itself without its secrets.
    ignored: tuple[str, ...] = field(default=(), compare=False)
    pasted: str | None = field(default=None, compare=False, repr=False)
    # The `gap.` pairs: settings that could change the output, and are never passed to an engine.
    unapplied: Mapping[str, str] = field(default_factory=dict)
    conditions: tuple[str, ...] = ()
    endpoint: str | None = None
    lora: str | None = None
    image: str | None = None  # of a pasted container. It tells sides apart, and is never started.
    transformers: str | None = None  # a release, which pip installs. A paste never sets this.
    compile: str | None = None  # None is the engine's own default
    uncompiled: tuple[str, ...] = ()
    cuda_graphs: bool = True
    build: str | None = None  # the folder of a build of llama.cpp. A paste never sets this.

    def __post_init__(self) -> None:
        for key, read in _READERS.items():
            value = getattr(self, key)
            default = self.__dataclass_fields__[key].default
            object.__setattr__(self, key, default if value is None else read(key, value))
        for prefix, name in _PREFIXES.items():
            object.__setattr__(self, name, _strings(prefix, getattr(self, name) or {}))
        if self.endpoint or self.engine == SERVER:
            self._require_a_server()
        if self.transformers and self.engine != DEFAULT:
            raise UsageError(
                f"engine={self.engine} has its own transformers. Leave transformers= out, and name "
                "another environment with python=."
            )
        # An engine may register more backends, so only a near miss counts as a slip here.
        if self.engine not in SERVING and self.attention and self.attention.isidentifier():
            close = difflib.get_close_matches(self.attention, ATTENTION, cutoff=0.75)
            if close and self.attention not in ATTENTION:
                hint = suggest(self.attention, ATTENTION)
                raise UsageError(f"Unknown attention {self.attention!r}. {hint}")

    def _require_a_server(self) -> None:
        if not self.endpoint:
            raise UsageError("Name the server, as in endpoint=http://127.0.0.1:8000/v1.")
        if others := [key for key in self.pairs() if key not in _OF_A_SERVER]:
            raise UsageError(
                f"{others[0]}= cannot be set in a running server. Beside endpoint=, give only "
                "model=, and dtype= or kv_cache_dtype= to say what it runs in."
            )
        object.__setattr__(self, "engine", SERVER)

    @classmethod
    def parse(cls, text: str) -> Config:
        """Read pairs such as `dtype=fp16,attention=eager`, or a pasted command."""
        if not isinstance(text, str) or not text.strip():
            raise UsageError("The configuration is empty. Write pairs such as dtype=fp16.")
        indented, text = text, text.lstrip("\ufeff").strip()
        if re.fullmatch(r"https?://\S+", text):
            raise UsageError("To ask a running server, put endpoint= before its address.")
        paste = None if _starts_with_key(text) else read_paste(indented)
        if paste is not None:
            config = cls.from_pairs([("engine", paste.scan.engine), *paste.pairs.items()])
            return config.replace(ignored=tuple(paste.ignored), pasted=paste.text)
        if "=" not in text:
            hint = f"Did you mean 'dtype={text}'?" if text.lower() in _DTYPES else _hint(text)
            shown = clean(text)[:80]
            raise UsageError(f"{shown!r} is neither a trace file nor key=value pairs. {hint}")
        return cls.from_pairs(split_pairs(text))

    @classmethod
    def from_pairs(cls, pairs: list[tuple[str, str]]) -> Config:
        values: dict[str, Any] = {name: {} for name in _PREFIXES.values()}
        for typed, value in pairs:
            if typed[:4] in _PREFIXES:
                holder, key = values[_PREFIXES[typed[:4]]], typed[4:]
            else:
                holder, key = values, typed.lower().replace("-", "_")
                if key not in _READERS:
                    raise UsageError(f"Unknown key {typed!r}. {_hint(key)}")
            if holder.setdefault(key, value) != value:
                raise UsageError(f"{typed} is given twice, with different values. Keep one.")
        return cls(**values)

    def pairs(self) -> dict[str, str]:
        """The settings that are not at their defaults, as they would be typed."""
        pairs = {}
        for key in _READERS:
            value = getattr(self, key)
            is_implied = (key, value) == ("engine", SERVER)
            if value != self.__dataclass_fields__[key].default and not is_implied:
                spelled = "+".join(value) if isinstance(value, tuple) else str(value)
                pairs[key] = "off" if value is False else spelled
        for prefix, name in _PREFIXES.items():
            pairs.update({prefix + k: v for k, v in sorted(getattr(self, name).items())})
        return pairs

    def engine_arguments(self) -> dict[str, Any]:
        """The `arg.` values, with numbers, booleans and JSON decoded."""
        return {name: decoded(text) for name, text in self.args.items()}

    @property
    def compiles(self) -> bool:
        """Whether compilation is asked for in so many words."""
        return self.compile not in (None, OFF)

    @property
    def trusts_code(self) -> bool:
        """A paste never sets this, and no `Config` that runs is made from a trace."""
        return self.engine_arguments().get("trust_remote_code") in (True, "true")

    def replace(self, **changes: Any) -> Config:
        return dataclasses.replace(self, **changes)

    def changed(self, change: Mapping[str, str | None]) -> Config:
        """With other values for some pairs. None leaves a key out."""
        pairs = [pair for pair in {**self.pairs(), **change}.items() if pair[1] is not None]
        return Config.from_pairs(pairs).replace(pasted=self.pasted, ignored=self.ignored)  # type: ignore[arg-type]

    def __str__(self) -> str:
        return join_pairs(self.pairs()) or "dtype=auto"

    def __hash__(self) -> int:
        return hash(str(self))


def _starts_with_key(text: str) -> bool:
    key = text.partition("=")[0].strip()
    if key == "image" and "\n" in text:  # a script's variable
        return False
    return key in _READERS or key[:4] in _PREFIXES


def _hint(key: str) -> str:
    known = {"tensor_parallel_size": "tp", "attn_implementation": "attention", "backend": "kernel"}
    known |= dict.fromkeys(("adapter", "peft", "lora_modules"), "lora")
    return suggest(known.get(key, key), [*_READERS, "env.NAME", "arg.NAME"])
