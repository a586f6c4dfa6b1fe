"""What a server computes in, as far as it or the user tells."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from workbench.config.engines import PASTED
from workbench.config.settings import Config
from workbench.engines.endpoint.client import Client, ServerError
from workbench.engines.endpoint.replies import counted, field
from workbench.formats.kv_cache import KV_DTYPES

_COARSEST = "bfloat16"
_DTYPES = {"half": "float16", "float": "float32", "f16": "float16", "bf16": "bfloat16"}
_DTYPES |= {name: name for name in ("float16", "bfloat16", "float32")}
_ENCODING = re.compile(r"(?<![a-z0-9])(b?f)p?16(?![a-z0-9])")  # in a GGUF file's name
_CACHE_METRIC = re.compile(r'^vllm:cache_config_info\{(?:.*,)?cache_dtype="(\w+)"', re.MULTILINE)
_EIGHT_BITS = re.compile(r"fp8|int8|w8a")


@dataclass(frozen=True)
class Precision:
    dtype: str = _COARSEST
    knows_dtype: bool = False
    knows_weights: bool = False  # whether they are the checkpoint's, or how they are quantised
    bits_per_weight: float | None = None  # of a GGUF file
    quantization: str | None = None  # a method that the checkpoint does not have
    kv_cache_dtype: str | None = None
    hides_cache: bool = False  # it is llama.cpp, whose KV cache may be quantised in blocks

    @property
    def is_in_blocks(self) -> bool:
        """Whether it serves a quantised GGUF file."""
        return (self.bits_per_weight or 16) < 15

    @property
    def has_eight_bits(self) -> bool:
        return bool(_EIGHT_BITS.search(self.quantization or "")) and "4" not in str(
            self.quantization
        )

    def effective(self) -> dict[str, str]:
        """As a manifest keeps it."""
        unknown = ["dtype"] * (not self.knows_dtype) + ["weights"] * (not self.knows_weights)
        unknown += ["cache"] * self.hides_cache
        pairs = {
            "dtype": self.dtype,
            "kv_cache_dtype": self.kv_cache_dtype,
            "bits_per_weight": self.bits_per_weight and f"{self.bits_per_weight:.4f}",
            "served_quantization": self.quantization,
            "unknown": "+".join(unknown),
        }
        return {key: str(value) for key, value in pairs.items() if value}

    @classmethod
    def recorded(cls, effective: Mapping[str, str]) -> Precision:
        unknown, bits = effective.get("unknown", "").split("+"), effective.get("bits_per_weight")
        return cls(
            effective.get("dtype", "float32"),
            "dtype" not in unknown,
            "weights" not in unknown,
            float(bits) if bits else None,
            effective.get("served_quantization"),
            effective.get("kv_cache_dtype"),
            "cache" in unknown,
        )

    def label(self) -> str:
        if self.is_in_blocks:
            return f"it serves a GGUF file with {self.bits_per_weight:.1f} bits a weight"
        dtype = f"it runs in {self.dtype}" if self.knows_dtype else "it does not tell its dtype"
        weights = f", on {self.quantization} weights" if self.quantization else ""
        cache = f", with a KV cache in {self.kv_cache_dtype}" if self.kv_cache_dtype else ""
        return dtype + weights + cache


def _optional(client: Client, route: str) -> dict[str, Any]:
    """A gateway may close these routes in any way. What they would tell then stays unknown."""
    with suppress(ServerError):
        return client.call(route, patient=False)
    return {}


def _of_settings(dtype: object, quantization: object, cache: object) -> Precision:
    known = _DTYPES.get(str(dtype).removeprefix("torch."))
    method = re.sub(r"[^\w.-]", "", str(quantization or ""))[:40] or None
    cached = str(cache) if str(cache) in KV_DTYPES else None
    return Precision(known or _COARSEST, bool(known), True, None, method, cached)


def _of_llama_cpp(client: Client, bits: float) -> Precision:
    """The size tells F16 from a quantised file, and only the file's name tells it from BF16."""
    file = Precision(_COARSEST, True, True, bits, hides_cache=True)
    if file.is_in_blocks:
        return file
    if bits > 31:  # its KV cache is still float16
        return replace(file, dtype="float16")
    name = re.split(r"[/\\]", str(_optional(client, "/props").get("model_path")))[-1]
    named = {_DTYPES[f"{kind}16"] for kind in _ENCODING.findall(name.lower())}
    return replace(file, dtype=named.pop()) if len(named) == 1 else replace(file, knows_dtype=False)


def _of_vllm(client: Client) -> Precision:
    """/server_info is there only with VLLM_SERVER_DEV_MODE=1. /metrics has the cache's dtype."""
    config = _optional(client, "/server_info?config_format=json").get("vllm_config")
    if isinstance(model := field(config, "model_config"), dict):
        cache = field(config, "cache_config", "cache_dtype")
        return _of_settings(model.get("dtype"), model.get("quantization"), cache)
    with suppress(ServerError):
        if (found := _CACHE_METRIC.search(client.text("/metrics"))) and found[1] in KV_DTYPES:
            return Precision(kv_cache_dtype=found[1])
    return Precision()


def _of_sglang(client: Client) -> Precision:
    for route in ("/server_info", "/get_server_info"):  # the second in older releases
        if "dtype" in (info := _optional(client, route)):
            return _of_settings(info["dtype"], info.get("quantization"), info.get("kv_cache_dtype"))
    return Precision()


def told(client: Client, served: Mapping[str, Any]) -> Precision:
    """`served` is the model's entry in /v1/models."""
    size, weights = (counted(served, "meta", name) for name in ("size", "n_params"))
    if size and weights:
        return _of_llama_cpp(client, 8 * size / weights)
    read = {PASTED: _of_vllm, "sglang": _of_sglang}.get(str(served.get("owned_by")))
    return read(client) if read else Precision()


def with_stated(precision: Precision, config: Config, is_quantised: bool) -> Precision:
    """The user's word comes first. A checkpoint that `is_quantised` has the server's weights."""
    if config.dtype != "auto":
        precision = replace(precision, dtype=config.dtype, knows_dtype=True, knows_weights=True)
    if is_quantised:
        precision = replace(precision, quantization=None, knows_weights=True)
    if config.kv_cache_dtype:
        precision = replace(precision, kv_cache_dtype=config.kv_cache_dtype.lower())
    is_stated = config.kv_cache_dtype or config.dtype != "auto"
    return replace(precision, hides_cache=False) if is_stated else precision
