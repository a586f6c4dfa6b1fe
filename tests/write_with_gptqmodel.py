"""Run in gptqmodel's environment: quantise a model, and save what its own kernel dequantises."""

import json
import sys

import torch
from gptqmodel import GPTQModel, QuantizeConfig
from safetensors.torch import save_file

source, cases = sys.argv[1], json.loads(sys.argv[2])
ids = torch.randint(3, 256, (8, 96), generator=torch.Generator().manual_seed(0)).tolist()
data = [{"input_ids": row, "attention_mask": [1] * len(row)} for row in ids]
for folder, settings in cases.items():
    config = QuantizeConfig(**settings, device="cpu", offload_to_disk=False)
    model = GPTQModel.load(source, config)
    model.quantize(data)
    model.save(folder, max_shard_size="60KB")
    loaded = GPTQModel.load(folder, backend="gptq_torch", device="cpu", dtype=torch.float16).model
    weights = {
        f"{name}.weight": module.dequantize_weight().T.float().contiguous()
        for name, module in loaded.named_modules()
        if hasattr(module, "qweight")
    }
    save_file(weights, f"{folder}.dense")
