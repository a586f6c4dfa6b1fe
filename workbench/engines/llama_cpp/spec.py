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
# Where a flag is left out, recent builds choose for themselves, and may well choose the same.
_PLAIN = {"arg.flash_attn": "off", "arg.gpu_layers": "0"}


def _reducible(config: Config) -> list[str]:
    """A quantised cache of values needs flash attention, so it is taken away first."""
    pairs = config.pairs()
    own = [f"arg.{name}" for name in config.args if llama_cpp.canonical(name) not in _KEPT]
    own = [key for key in own if pairs[key] != _PLAIN.get(key)]
    own.sort(key=lambda key: (not _LIKELY.search(key), key != "arg.flash_attn"))
    return [*own, *(key for key in pairs if key == "kv_cache_dtype" or key.startswith("env."))]


def _command(config: Config) -> str:
    config = arguments.spelled(config)
    variables = [f"{name}={shlex.quote(value)}" for name, value in config.env.items()]
    flags = [word for name, value in config.args.items() for word in llama_cpp.flag(name, value)]
    return " ".join([*variables, shlex.join([builds.PROGRAM, "-m", str(config.model), *flags])])


def _keep_list(folder: Path, modules: Sequence[str]) -> str:
    from workbench.engines.llama_cpp.dense_copy import keep_list

    return keep_list(folder, modules)


def _require(config: Config) -> None:
    arguments.require_own_keys(config)
    builds.server_of(config)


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
        {"arg.flash_attn": ("arg.cache_type_v",)},
    ),
    spelled=arguments.spelled,
    require=_require,
    programs=builds.build_files,
    keep_list=_keep_list,
)
