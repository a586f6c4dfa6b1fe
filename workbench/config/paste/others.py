"""Recognise the commands of other engines. Their flags look like vLLM's, and mean other things."""

from __future__ import annotations

import re
from typing import NoReturn

from workbench.base.errors import UsageError

_PROGRAM = r"(?:^|[\s;&|\"'])(?:[\w.~/-]*[/\\])?"
_END = r"(?:\.exe)?(?![\w./-])"
# A launcher, an image, an import, a call, or a flag that only this engine has.
_SIGNS = {
    "a program of SGLang's other than its server": (
        rf"\bsglang\.\w|{_PROGRAM}sglang serve|lmsysorg/sglang(?![\w-])|\b(?:import|from) sglang\b"
        r"|\bsgl\.Engine\(|\bServerArgs\(|--mem-fraction-static"
    ),
    "TensorRT-LLM": (
        rf"{_PROGRAM}trtllm-(?:serve|build|bench|eval){_END}|\btensorrt_llm\b|/tensorrt-llm[/:]"
        r"|--extra_llm_api_options"
    ),
    "a program of llama.cpp's other than llama-server and llama-cli": (
        rf"{_PROGRAM}llama-(?:server|cli|bench|run|perplexity|completion){_END}|\bllama_cpp\b"
        r"|/llama\.cpp[/:]|\s-m \S+\.gguf\b|--ctx-size|--n[-_]gpu[-_]layers|\s-ngl\s"
    ),
    "Ollama": rf"{_PROGRAM}ollama (?:run|serve)|ollama/ollama\b",
    "MLX": r"\bmlx_lm\b",
    "Aphrodite": rf"{_PROGRAM}aphrodite (?:run|serve)",
    "TGI": r"\btext-generation-(?:launcher|inference)\b",
    "LMDeploy": rf"{_PROGRAM}lmdeploy (?:serve|chat)|\b(?:import|from) lmdeploy\b",
}
# Trainers that start vLLM themselves, and then overwrite its weights.
_TRAINERS = {
    "verl": r"\bverl\.trainer\b|\bactor_rollout_ref\.\w",
    "OpenRLHF": r"\bopenrlhf\.cli\b",
}


def refuse(what: str) -> NoReturn:
    step = "type pairs such as engine=vllm,dtype=bf16"
    raise UsageError(
        f"This paste is for {what}, whose settings cannot be pasted. To judge it as it runs, give "
        "its OpenAI-compatible server as endpoint=URL. To run its checkpoint under another engine, "
        f"{'type model=ollama:NAME' if what == 'Ollama' else step}."
    )


def refuse_other_engines(text: str) -> None:
    text = re.sub(r"(?m)(^|\s)#\s.*", "", text) or text
    for trainer, signs in _TRAINERS.items():
        if re.search(signs, text):
            raise UsageError(
                f"This paste is a training command for {trainer}, and only vLLM's settings can be "
                "pasted. The trainer overwrites the engine's weights as it runs, which no command "
                "shows. To judge the engine on a saved checkpoint, paste the `Initializing a V1 "
                "LLM engine` line from its log, or type pairs such as engine=vllm,tp=2."
            )
    for engine, signs in _SIGNS.items():
        if re.search(signs, text):
            refuse(engine)
