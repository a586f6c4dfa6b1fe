"""Read a pasted llama-server or llama-cli command, by llama.cpp's `common/arg.cpp`.

The program that it names is never run. A flag that is listed nowhere here is a gap.
"""

from __future__ import annotations

import re

from workbench.base.privacy import is_secret
from workbench.config.engines import GGUF_ENGINE
from workbench.config.paste import commands, harmless, shell
from workbench.config.paste.containers import after_image, is_container
from workbench.config.paste.items import Item, Scan
from workbench.config.paste.shell import Word

_PROGRAM = re.compile(r"""["']?(\S*[/\\])?llama-(server|cli|completion)(\.exe)?["']?""")
_IMAGE = re.compile(r"\S*/llama\.cpp:(server|light)\S*")


def _table(text: str) -> dict[str, str]:
    """From each spelling to the first of its group."""
    groups = [group.split("|") for group in text.split()]
    return {name: group[0] for group in groups for name in group}


_NUMBER, _WORD = r"-?\d{1,9}(\.\d{1,12})?(e-?\d{1,2})?", r"-?[\w,.]{1,200}"
_VALUES = {
    _NUMBER: _table(
        """ctx_size|c batch_size|b ubatch_size|ub parallel|np threads|t threads_batch|tb keep
        main_gpu|mg n_cpu_moe|ncmoe cache_reuse rope_scale rope_freq_base rope_freq_scale
        yarn_orig_ctx yarn_beta_slow yarn_beta_fast fit_ctx|fitc"""
    ),
    _WORD: _table(
        """gpu_layers|ngl|n_gpu_layers cache_type_k|ctk cache_type_v|ctv flash_attn|fa device|dev
        split_mode|sm tensor_split|ts rope_scaling fit fit_target|fitt"""
    ),
    r"[\w\\.|()\[\]{}^$*+?=,-]{1,400}": _table("override_tensor|ot"),
}
_SWITCHES = _table(
    """swa_full cpu_moe|cmoe kv_offload|kvo no_kv_offload|nkvo repack no_repack|nr op_offload
    no_op_offload kv_unified|kvu no_kv_unified|no_kvu context_shift no_context_shift mmap no_mmap
    cont_batching|cb no_cont_batching|nocb cache_prompt no_cache_prompt no_host jinja no_jinja"""
)
_APPLIED = {name: long for table in (*_VALUES.values(), _SWITCHES) for name, long in table.items()}
_APPLIED |= _table("model|m hf_repo|hf|hfr hf_file|hff model_url|mu")
# Sampling, the interfaces, logging, and what only changes how fast it runs.
_HARMLESS_SWITCHES = re.compile(
    r"""(no_)?(perf|escape|warmup|webui|ui|slots|display_prompt|conversation|cnv|direct_io|dio
    |log_(prefix|timestamps)|show_timings|mmproj(_auto|_offload)?|prefill_assistant)
    |e|v|i|if|st|sp|mli|co|mlock|metrics|props|verbose(_prompt)?|log_(verbose|disable)|offline
    |ignore_eos|interactive(_first)?|single_turn|special|multiline_input|simple_io|reuse_port
    |check_tensors|color""",
    re.VERBOSE,
)
_HARMLESS_VALUES = re.compile(
    r"""host|port|path|api_\w+|ssl_\w+|a|alias|tags|to|timeout|threads_http|slot_save_path|hft
    |hf_token|log_(file|colors|verbosity)|lv|verbosity|(web)?ui_config\w*|sleep_idle_seconds
    |n|(n_)?predict|s|seed|temp(erature)?|top_(k|p|n_?sigma)|min_p|typical(_p)?|xtc_\w+|dry_\w+
    |samplers?(_seq)?|repeat_(last_n|penalty)|(presence|frequency)_penalty|dynatemp_\w+|mirostat\w*
    |p|prompt|f|file|sys|system_prompt(_file)?|r|reverse_prompt|in_(prefix|suffix)|reasoning_format
    |numa|prio(_batch)?|poll(_batch)?|cpu_(mask|range|strict)(_batch)?|C|Cr|dt|defrag_thold""",
    re.VERBOSE,
)
_VARIABLE = re.compile(r"(GGML|LLAMA)_(?!ARG_|CACHE|BACKEND_PATH)[A-Z\d_]+")
_TRUTH = _table("on|true|1|enabled off|false|0|disabled auto|-1")


def canonical(flag: str) -> str:
    name = flag.lstrip("-").replace("-", "_")
    return _APPLIED.get(name, name)


def flag(name: str, value: str) -> list[str]:
    """One of a side's `arg.` pairs, as words of a command."""
    spelled = name.replace("_", "-")
    if name == "flash_attn":
        return [f"--{spelled}", _TRUTH.get(value.lower(), value)]
    return {"true": [f"--{spelled}"], "false": [f"--no-{spelled}"]}.get(
        value, [f"--{spelled}", value]
    )


def _after_program(words: list[Word]) -> int | None:
    found = [n + 1 for n, word in enumerate(words) if _PROGRAM.fullmatch(word.text)]
    if is_container(words) and (at := after_image(words)) <= len(words):
        found = [n for n in found if n > at] or [at] * bool(_IMAGE.fullmatch(words[at - 1].text))
        if found == [len(words)]:  # variables may say everything
            return len(words)
    return next((n for n in found if n < len(words) and words[n].text.startswith("-")), None)


def _stands_alone(name: str) -> bool:
    return name in _SWITCHES or bool(_HARMLESS_SWITCHES.fullmatch(name))


DIALECT = commands.Dialect(
    after_launcher=_after_program,
    canonical=canonical,
    stands_alone=lambda name: _stands_alone(canonical(name)),
    needs_value=lambda name: canonical(name) in {*_APPLIED.values()} - {*_SWITCHES, "flash_attn"},
    takes_several=lambda name: False,
    takes_model_by_position=False,
)


def scan(text: str) -> Scan | None:
    """None unless the text starts one of llama.cpp's programs."""
    if not any(map(_after_program, shell.commands(text))):
        return None
    found = commands.scan_command(text, DIALECT)
    found.engine = GGUF_ENGINE
    return found


def pairs_of(item: Item) -> dict[str, str] | None:
    """None if it is not applied, and nothing if it is harmless."""
    value = item.value
    if item.variable and not item.name.startswith("LLAMA_ARG_"):
        if is_secret(item.name) or harmless.is_harmless_variable(item.name):
            return {}
        is_plain = value is not None and re.fullmatch(r"[\d,]{1,40}", value)
        return (
            {f"env.{item.name}": str(value)}
            if is_plain and _VARIABLE.fullmatch(item.name)
            else None
        )
    name = canonical(item.name.removeprefix("LLAMA_ARG_").lower() if item.variable else item.name)
    if _HARMLESS_SWITCHES.fullmatch(name) or _HARMLESS_VALUES.fullmatch(name):
        return {}
    if not value:
        return None
    if name == "model":
        return {"model": value}
    if name in ("flash_attn", *_SWITCHES):
        state = _TRUTH.get(value.lower())
        if name == "flash_attn" or state not in ("on", "off"):
            return {"arg.flash_attn": state} if state and name == "flash_attn" else None
        is_negated = name.startswith("no_") and name != "no_host"
        key = name.removeprefix("no_") if is_negated else name
        return {f"arg.{key}": "true" if (state == "on") != is_negated else "false"}
    fits = any(name in table and re.fullmatch(form, value) for form, table in _VALUES.items())
    return {f"arg.{name}": value} if fits else None
