"""What serving engines share, on an engine that is not vLLM: a few fused torch modules."""

import torch
from torch import nn

from benchmarks.tiny import tiny_model
from workbench.engines.common.batches import Request, Scheduled, split_batch
from workbench.engines.common.counterparts import counterparts_of
from workbench.engines.common.layers import Linear, Place
from workbench.engines.common.matching import match_modules
from workbench.engines.common.names import same_holders


class Block(nn.Module):
    def __init__(self, **children):
        super().__init__()
        self._modules.update(children)

    def forward(self, x):
        return x


def fused(inputs, *widths):
    linear = nn.Linear(inputs, sum(widths))
    linear.widths = widths
    return linear


class FakeLayers:
    place = Place(0, 1, 0, 1, 0)

    def __init__(self):
        attention = Block(qkv=fused(64, 64, 32, 32), o_proj=fused(64, 64))
        mlp = Block(both=fused(64, 128, 128), down_proj=fused(128, 64))
        layers = nn.ModuleList([Block(self_attn=attention, mlp=mlp)])
        self.model = Block(model=Block(embed_tokens=nn.Embedding(256, 64), layers=layers))

    def role(self, module):
        return {nn.Linear: "linear", nn.Embedding: "embedding"}.get(type(module))

    def linear(self, module):
        return Linear(tuple((width, 1) for width in module.widths), module.in_features, 1)

    def fused_parts(self):
        return {"qkv": ["q_proj", "k_proj", "v_proj"], "both": ["gate_proj", "up_proj"]}

    def destination(self, key):
        module, names = self.model, key.split(".")
        while names[0] in module._modules:
            module = module._modules[names.pop(0)]
        return module, len(names)

    def head_is_plain(self):
        return True


def test_fused_projections_and_their_parents_get_transformers_names():
    counterparts = counterparts_of(tiny_model("llama", num_hidden_layers=1))
    found = {m.own: m.names for m in match_modules(FakeLayers(), counterparts, "model")}
    attention, mlp = "model.layers.0.self_attn", "model.layers.0.mlp"
    assert found[f"{attention}.qkv"] == tuple(f"{attention}.{x}_proj" for x in "qkv")
    assert found[f"{mlp}.both"] == (f"{mlp}.gate_proj", f"{mlp}.up_proj")
    assert all(found[name] == (name,) for name in (attention, mlp, "model.layers.0", "model"))


def test_a_parent_is_paired_only_with_those_that_hold_the_same_leaves():
    ours = [(1, "block.attn.q"), (2, "block.attn.o"), (3, "block.mlp.up"), (4, "block.mlp.down")]
    theirs = [(1, "b.mix.core.wq"), (2, "b.mix.core.wo"), (3, "b.w1"), (4, "b.w2")]
    holders = same_holders(ours, theirs)
    assert holders["block.attn"] == ["b.mix", "b.mix.core"]
    assert (holders["block"], holders["block.mlp"]) == (["b"], [])


def test_a_flat_batch_is_cut_by_request_and_rejected_drafts_are_left_out():
    drafting = Request(0, [5, 6], [7, 8, 9, 10], position=2)
    chunked = Request(1, [1, 2, 3, 4, 5], [6], position=2)
    batch = [Scheduled(drafting, 3, [8, 99]), Scheduled(chunked, 2, [])]
    parts, wanted = split_batch(batch, [2, 3, 4, 2, 3])
    assert [(part.offset, part.tokens) for part in parts] == [(0, [7, 8]), (3, [3, 4])]
    assert drafting.drafts == [(3, 8, True), (4, 99, False)] and wanted == [8, 9, 10, 5]
    rows = [part.step(0).streams["decoder"] for part in parts]
    assert [(r.position, r.phase[0]) for r in rows] == [((2, 3), "decode"), ((2, 3), "prefill")]
    parts[0].score(torch.eye(16)[[8, 0, 0, 0, 0]])
    assert drafting.gaps == [0.0, 1.0]
