"""The settings that could change the output and did not act in this run, each with the reason.

Which pasted settings are harmless is decided in `config/paste/harmless.py`; none reaches here.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from workbench.base.files import read_json
from workbench.config.conditions import BATCHING, CHUNKED_PREFILL, PREFIX_CACHE
from workbench.config.paste import as_pasted
from workbench.config.paste.harmless import is_default
from workbench.config.paste.reading import NO_CONSENT, UNREAD
from workbench.config.paste.vocabulary import platform_of
from workbench.config.settings import Config
from workbench.engines.vllm import lora
from workbench.engines.vllm.arguments import SWITCHES

# Even where one of these is passed on, no request that is judged makes use of it.
_NEVER_USED = {
    r"\w+_context_parallel_size": "capture does not follow a context that is split across ranks",
    r"kv_transfer_config|kv_offloading_size": "no request read a cache that was moved",
    r"data_parallel_(?!size$)\w+": "the workbench starts the replicas itself",
    r"\w*chat_template\w*|add_bos_token": "the prompts were made by the checkpoint's settings",
}
_NO_ADAPTER = "no request names an adapter, so add lora=FOLDER to the side's pairs"
_GPU_ONLY = re.compile(
    r"compilation_config|optimization_level|\w*cudagraph\w+|\w*flashinfer\w+|attention_config"
    r"|(moe|all2all|\w+_(prefill|decode|topk|attn))_backend|cpu_offload_gb"
)
_OFFICIAL_IMAGE = re.compile(
    r"(?:docker\.io/)?vllm/vllm-openai(?::latest|:v?(\d+(?:\.\d+)+)(?:-cu\d+)?)?"
)
_CONDITION_OF = {switch: name for name, switch in SWITCHES.items()}
_PLATFORMS = {"gpu": ("cuda", "rocm"), "cuda": ("cuda",), "rocm": ("rocm",)}
_OFF: tuple[object, ...] = (None, False, "auto", {}, {"mode": 0})


@dataclasses.dataclass(frozen=True)
class Run:
    arguments: Collection[str]  # that this release has
    variables: Collection[str]  # that it reads
    platform: str  # cuda, rocm, cpu or another
    unmet: Mapping[str, str]  # the serving conditions that no request met, each with the reason
    drafts: int  # tokens that were drafted
    has_code: bool  # whether the checkpoint brings code of its own


def describe_run(llm: Any, met: Collection[str], drafts: int, folder: Path) -> Run:
    from vllm import EngineArgs, envs
    from vllm.platforms import current_platform

    block = llm.llm_engine.vllm_config.cache_config.block_size
    reasons = {
        BATCHING: "no two prompts shared a batch",
        PREFIX_CACHE: f"no request hit the cache, which takes a prompt of over {block} tokens",
        CHUNKED_PREFILL: "no prompt was prefilled in parts",
    }
    files = [folder / f"{kind}config.json" for kind in ("", "tokenizer_", "preprocessor_")]
    return Run(
        {field.name for field in dataclasses.fields(EngineArgs)},
        set(envs.environment_variables),
        current_platform.device_name,
        {name: why for name, why in reasons.items() if name not in met},
        drafts,
        any("auto_map" in read_json(file) for file in files if file.is_file()),
    )


def find(config: Config, run: Run) -> dict[str, str]:
    unmet = [(name, run.unmet[name]) for name in config.conditions if name in run.unmet]
    pasted = [*_withheld(config, run), *_other_release(config)]
    return dict([*unmet, *_arguments(config, run), *_variables(config, run), *pasted])


def _other_release(config: Config) -> Iterator[tuple[str, str]]:
    """No container is started. The installed vLLM stands only for an official image of its own
    release, or of none in particular.
    """
    if config.image is None:
        return
    installed, official = metadata.version("vllm"), _OFFICIAL_IMAGE.fullmatch(config.image)
    if not official or (
        official[1] and not f"{installed.partition('+')[0]}.".startswith(f"{official[1]}.")
    ):
        yield f"the image {config.image}", f"vLLM {installed} ran in its place"


def _never_used(name: str) -> str | None:
    return next((why for names, why in _NEVER_USED.items() if re.fullmatch(names, name)), None)


def _arguments(config: Config, run: Run) -> Iterator[tuple[str, str]]:
    for name, value in config.engine_arguments().items():
        if name not in run.arguments:
            yield name, "this release of vLLM has no such argument"
        elif value in _OFF or is_default(name, config.args[name]):
            continue
        elif why := _never_used(name) or run.unmet.get(_CONDITION_OF.get(name, "")):
            yield name, why
        elif name in lora.ARGUMENTS and config.lora is None:
            yield name, _NO_ADAPTER
        elif name in ("speculative_config", "spec_method", "spec_model") and not run.drafts:
            yield name, "no draft token was judged"
        elif name == "compilation_config" and _compiles_anywhere(value):
            continue
        elif _GPU_ONLY.fullmatch(name) and run.platform == "cpu":
            yield name, "it acts only on a GPU"


def _compiles_anywhere(compilation: object) -> bool:
    """A CPU has neither CUDA graphs nor vLLM's own passes over the graph."""
    given = compilation if isinstance(compilation, dict) else {"mode": compilation}
    pairs = (pair for pair in given.items() if pair != ("cudagraph_mode", "NONE"))
    return all(key in ("mode", "backend") for key, _ in pairs)


def _variables(config: Config, run: Run) -> Iterator[tuple[str, str]]:
    for name in config.env:
        platform = platform_of(name)
        if platform and name.startswith("VLLM_") and name not in run.variables:
            yield name, "this release of vLLM does not read it"
        elif platform in _PLATFORMS and run.platform not in _PLATFORMS[platform]:
            yield name, f"it acts only on {' or '.join(_PLATFORMS[platform])}, not {run.platform}"


def _withheld(config: Config, run: Run) -> Iterator[tuple[str, str]]:
    for name in config.unapplied:
        why = "it may hold settings" if name == UNREAD else "it is not taken from a paste"
        if name != "lora_modules":
            yield as_pasted(name), ", and ".join(filter(None, [why, _never_used(name)]))
        elif config.lora is None:
            yield as_pasted(name), f"{why}, and {_NO_ADAPTER}"
    asked = any(NO_CONSENT in note for note in config.ignored) and not config.trusts_code
    if asked and run.has_code:
        yield "--trust-remote-code", f"the checkpoint has code of its own, and {NO_CONSENT}"
