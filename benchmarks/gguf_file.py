"""Write a Llama with a byte-level BPE tokenizer as a GGUF file, for llama-server."""

from __future__ import annotations

import json
from collections.abc import Container
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer


def _paired(weight: torch.Tensor, heads: int) -> torch.Tensor:
    """transformers rotates a head's two halves against each other, and llama.cpp neighbours."""
    return weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    ids, special = range(len(tokenizer)), tokenizer.added_tokens_decoder
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
    writer.add_token_types([gguf.TokenType["CONTROL" if n in special else "NORMAL"] for n in ids])
    writer.add_token_merges([" ".join(pair) for pair in merges] or ["a never"])  # it needs one
    writer.add_add_bos_token(False)
    if tokenizer.eos_token_id is not None:
        writer.add_eos_token_id(tokenizer.eos_token_id)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def write_gguf(folder: Path, out: Path, kind: str = "BF16", unpaired: Container[int] = ()) -> Path:
    """`kind` is the type of its matrices. `unpaired` plants a fault: in those layers, q and k keep
    transformers' order.
    """
    stored = gguf.GGMLQuantizationType[kind]
    config, writer = AutoConfig.from_pretrained(folder), gguf.GGUFWriter(out, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    _add_tokenizer(writer, folder)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    rotated = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for key, weight in load_file(folder / "model.safetensors").items():
        name, heads = names.get_name(key, (".weight",)), rotated.get(key.split(".")[-2])
        if heads and int(key.split(".")[2]) not in unpaired:
            weight = _paired(weight, heads)
        if weight.ndim == 1:
            writer.add_tensor(name, weight.float().numpy())
        else:
            writer.add_tensor(name, gguf.quantize(weight.float().numpy(), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return out
