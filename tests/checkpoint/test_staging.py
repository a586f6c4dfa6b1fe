from pathlib import Path

import torch
from safetensors.torch import save_file

from workbench.checkpoint.files import TensorFiles
from workbench.checkpoint.staging import HeldFiles


def test_held_scales_do_not_keep_their_files_mapped(tmp_path):
    scales = {f"model.layers.0.experts.{n}.scale": torch.full((4, 4), n + 0.5) for n in range(8)}
    for n, name in enumerate(scales):
        save_file({name: scales[name]}, tmp_path / f"model-{n}.safetensors")
    held = HeldFiles(TensorFiles(tmp_path))
    assert all(torch.equal(held.read(name), scale) for name, scale in scales.items())
    mapped = Path("/proc/self/maps").read_text()
    assert sum(str(path) in mapped for path in tmp_path.iterdir()) <= 1
