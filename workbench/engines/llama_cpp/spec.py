"""Read from the source of llama.cpp's build 9222."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from workbench.config.conditions import BATCHING, CHUNKED_PREFILL, PREFIX_CACHE
from workbench.config.engines import GGUF_ENGINE
from workbench.config.paste import llama_cpp
from workbench.config.settings import Config
from workbench.engines.llama_cpp import arguments, builds
from workbench.engines.spec import Serving, Spec

_KEPT = ("ctx_size", "threads", "threads_batch")  # they make it fit, and stay in every start
_LIKELY = re.compile(r"cache_type|gpu_layers|flash_attn|device|rope|yarn")
# Where a flag is left out, recent builds choose for themselves, and may well choose the same. With
# no layer on a GPU, a long prompt's products still go there, unless there is no device.
_PLAIN = {"arg.flash_attn": "off", "arg.gpu_layers": "0", "arg.device": "none"}
_BOUND = {"arg.flash_attn": ("arg.cache_type_v",), "arg.gpu_layers": ("arg.device",)}
_PICKS_A_DEVICE = re.compile(r"env\.(VK_\w+|\w+_VISIBLE_DEVICES|LD_LIBRARY_PATH)")


def _reducible(config: Config) -> list[str]:
    """A quantised cache of values needs flash attention, so that comes first, and goes last."""
    pairs = config.pairs()
    own = [f"arg.{name}" for name in config.args if name not in (*_KEPT, "device")]
    keys = dict.fromkeys(["arg.flash_attn", "arg.gpu_layers", *own])
    if pairs.get("arg.device") == "none":
        del keys["arg.gpu_layers"]
    if pairs.get("arg.flash_attn") == "off":
        del keys["arg.flash_attn"]
    variables = [key for key in pairs if key[:4] == "env." and not _PICKS_A_DEVICE.fullmatch(key)]
    return [*sorted(keys, key=lambda key: not _LIKELY.search(key)), *variables]


def _command(config: Config) -> str:
    config = arguments.spelled(config)
    variables = [f"{name}={shlex.quote(value)}" for name, value in config.env.items()]
    flags = [word for name, value in config.args.items() for word in llama_cpp.flag(name, value)]
    return " ".join([*variables, shlex.join([builds.PROGRAM, "-m", str(config.model), *flags])])


def _keep_list(folder: Path, modules: Sequence[str]) -> str:
    from workbench.engines.llama_cpp.dense_copy import keep_list

    return keep_list(folder, modules)


def _checked(config: Config) -> Config:
    arguments.require_own_keys(config)
    builds.server_of(config)
    return arguments.spelled(config)


SPEC = Spec(
    name=GGUF_ENGINE,
    engine="LlamaCppEngine",
    choices={"kernel": (), "attention": ()},
    kernels={},
    refuses=lambda key, value, on_gpu: (
        "is set by llama.cpp's own flags" if key in ("kernel", "attention", "dtype", "tp") else None
    ),
    transformers_modules=False,
    own_environment=False,
    serving=Serving(
        {
            BATCHING: {"arg.parallel": "1"},
            PREFIX_CACHE: {"arg.cache_prompt": "false"},
            CHUNKED_PREFILL: {},  # a setting decides this, and no request
        },
        _reducible,
        lambda config: config,
        _PLAIN,
        _command,
        _BOUND,
    ),
    spelled=arguments.spelled,
    checked=_checked,
    programs=builds.build_files,
    keep_list=_keep_list,
)
