"""Show one module's mismatch without the rest of the model: `python reproduce.py [DEVICE]`.

It needs torch and safetensors, and transformers unless the module is a plain linear layer.
It exits with 1 if the recorded output is wrong, and with 0 if it is not.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

HERE = Path(__file__).parent


def build(case: dict[str, Any], weights: dict[str, torch.Tensor], attention: str) -> Any:
    with torch.device("meta"):
        if case["model_class"] is None:
            outputs, inputs = weights["weight"].shape
            return torch.nn.Linear(inputs, outputs, bias="bias" in weights)
        import transformers

        kind = getattr(transformers, case["model_class"])
        config = kind.config_class.from_dict(case["config"], attn_implementation=attention)
        return kind(config).eval().get_submodule(case["module"])


def run(case: dict[str, Any], dtype: torch.dtype, as_the_side: bool, device: str) -> torch.Tensor:
    weights, inputs = (load_file(HERE / f"{n}.safetensors", device) for n in ("weights", "input"))
    if as_the_side and (HERE / "side_weights.safetensors").exists():
        weights |= load_file(HERE / "side_weights.safetensors", device)
    module = build(case, weights, case["attention"] if as_the_side else "eager")
    for name, weight in weights.items():
        path, _, attribute = name.rpartition(".")
        owner = module.get_submodule(path)
        if attribute in owner._parameters:
            weight = torch.nn.Parameter(weight.to(dtype))
        setattr(owner, attribute, weight)

    def argument(value: Any) -> Any:
        if isinstance(value, dict):
            tensor = inputs[value["tensor"]]
            return tensor.to(dtype) if tensor.is_floating_point() else tensor
        return tuple(map(argument, value)) if isinstance(value, list) else value

    with torch.no_grad():
        output = module(*argument(case["args"]), **{k: argument(v) for k, v in case["kwargs"]})
    return (output if torch.is_tensor(output) else output[0]).cpu()


def error(output: torch.Tensor, expected: torch.Tensor, rows: torch.Tensor) -> float:
    """The worst token's relative L2. `rows` is False for padding."""
    ours, theirs = (x.double().reshape(len(rows), -1)[rows] for x in (output, expected))
    errors = (ours - theirs).norm(dim=1) / theirs.norm(dim=1).clamp(min=1e-300)
    return float(errors.nan_to_num(torch.inf, torch.inf).max())


def main(device: str = "cpu") -> int:
    case = json.loads((HERE / "case.json").read_text(encoding="utf-8"))
    saved = load_file(HERE / "output.safetensors")
    dtype = getattr(torch, case["dtype"])
    outputs = {
        "the reference, here, in float32": run(case, torch.float32, False, device),
        f"with the side's weights, here, in {case['dtype']}": run(case, dtype, True, device),
        "the output that was recorded": saved["recorded"],
    }
    print(f"{case['module']}: the worst token's relative error (allowed: {case['allowed']:.2g})")
    for label, output in outputs.items():
        size = error(output, saved["expected"], saved["rows"])
        print(f"  {label:<46}{size:>9.2g}  {'MISMATCH' if size > case['allowed'] else 'ok'}")
    return int(size > case["allowed"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:2]))
