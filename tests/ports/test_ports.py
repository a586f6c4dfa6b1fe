import copy
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import workbench as wb
from benchmarks.models import base, variant
from benchmarks.tiny import tiny_model
from tests.conftest import IDS
from tests.ports.models import Port

pytestmark = pytest.mark.slow

ASK = {"prompts": IDS, "new_tokens": 2}
WAYS = [
    (),
    ("fused",),
    ("fused", "turned", "residual apart"),
    ("split", "padded"),
    ("permuted", "interleaved"),
    ("bare", "folded"),
]


def compared(port, **options):
    return wb.compare(base("llama"), port, **ASK | options)


def culprit(result):
    verdict = result.verdict
    assert verdict.status in ("diverge", "collapse"), verdict.summary
    return verdict.side, verdict.module


@pytest.mark.parametrize("ways", WAYS, ids="+".join)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_right_port_agrees(ways, dtype):
    result = compared(Port(base("llama"), *ways).to(dtype))
    assert result.verdict.status == "agree", result.verdict.summary


@pytest.mark.parametrize("ways", WAYS, ids="+".join)
def test_a_wrong_activation_is_named_in_both_vocabularies(ways):
    port = Port(base("llama"), *ways)
    port.layers[1].ffn.act = F.gelu
    result = compared(port)
    assert [f.module for f in result.findings] == ["model.layers.1.mlp"]
    assert result.verdict.own_module == "layers.1.ffn"
    assert "In the port, that is layers.1.ffn." in result.verdict.summary


def test_the_map_is_shown(tmp_path):
    result = compared(Port(base("llama"), "fused", "turned"))
    rows = result.names.set_index("module")
    assert rows.loc["model.layers.2.self_attn.k_proj"].tolist() == [
        "layers.2.attn.wqkv",
        "weights, transposed, channels 64 to 95",
    ]
    assert rows.loc["model.layers.0.mlp.up_proj", "matched_by"].endswith("channels reordered")
    assert rows.own_module[["model.layers.1", "model.norm"]].tolist() == ["layers.1", "norm"]
    assert "layers.2.attn.wqkv" in result.to_html(tmp_path / "r.html").read_text()
    assert len(json.loads(result.to_json(tmp_path / "r.json").read_text())["names"]) == len(rows)
    again = wb.compare(base("llama"), result.trace_b.save(tmp_path / "port.zip"))
    assert again.verdict.status == "agree" and again.names.equals(result.names)


@pytest.mark.parametrize(
    ("ways", "cause"),
    [
        (("interleaved",), "rope_style"),
        (("interleaved", "fused", "residual apart"), "rope_style"),
        (("permuted",), "rope_style"),
        (("no rope",), "no_rope"),
        (("unscaled",), "unscaled"),
    ],
)
def test_a_slip_in_attention_is_explained(ways, cause):
    result = compared(Port(base("llama"), *ways))
    assert {f.module for f in result.findings} == {f"model.layers.{n}.self_attn" for n in range(3)}
    assert culprit(result) == ("b", "model.layers.0.self_attn")
    assert result.findings[0].causes == (cause,)


def swap(port):
    ffn = port.layers[1].ffn
    ffn.w1.weight, ffn.w3.weight = ffn.w3.weight, ffn.w1.weight


def from_another_layer(port):
    port.layers[1].attn.wv.weight = port.layers[0].attn.wv.weight


def never_loaded(port):
    for layer in port.layers:
        layer.attn.wo.reset_parameters()


def transposed(port):
    for layer in port.layers:
        layer.attn.wo.weight.data = layer.attn.wo.weight.data.T.contiguous()


def wrong_gain(port):
    port.layers[2].norm2.gain.data.fill_(1)


@pytest.mark.parametrize(
    ("plant", "module"),
    [
        (swap, "1.mlp.gate_proj"),
        (from_another_layer, "1.self_attn.v_proj"),
        (never_loaded, "0.self_attn.o_proj"),
        (transposed, "0.self_attn.o_proj"),
        (wrong_gain, "2.post_attention_layernorm"),
    ],
)
def test_a_loader_s_mistake_is_a_fault_of_weights(plant, module):
    plant(port := Port(base("llama")))
    result = compared(port)
    assert (*culprit(result), result.verdict.kind) == ("b", f"model.layers.{module}", "weights")


def test_a_port_that_skips_a_block_or_reorders_its_vocabulary_does_not_agree():
    short, shuffled = Port(base("llama")), Port(base("llama"))
    short.layers[2].forward = lambda x: x
    shuffled.output.weight.data = shuffled.output.weight.data.flip(0)
    assert culprit(compared(short))[1] in ("model", "model.layers.2")
    assert culprit(compared(shuffled)) == ("b", "lm_head")


def test_names_override_the_evidence():
    port = Port(base("llama"), "fused")
    port.layers[0].attn.wqkv.reset_parameters()
    for layer in port.layers[1:]:
        layer.attn.wqkv.reset_parameters()
    assert culprit(compared(port))[1] == "model.layers.0.self_attn"
    parts = [f"model.layers.*.self_attn.{part}_proj" for part in "qkv"]
    result = compared(port, names={"layers.*.attn.wqkv": parts, "norm": None})
    assert culprit(result)[1] == "model.layers.0.self_attn.q_proj"
    assert "norm" not in result.names.own_module.tolist()
    assert "names={'layers.*.attn.wqkv'" in result.command


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"layers.*.attn.w0": "model.layers.*.mlp"}, "matches none"),
        ({"model.layers.*.mlp": "layers.*.ffn"}, "own names are the keys"),
        ({"layers.*.ffn": "model.layers.*.mpl"}, "Did you mean 'model.layers.0.mlp'"),
        ({"layers.*.ffn": "model.norm"}, "same number of"),
        ({"layers.*.ffn.w1": "model.layers.*.mlp"}, "gives 128 values a token"),
        (["wo"], "names= maps"),
    ],
)
def test_wrong_names_are_refused(names, message):
    with pytest.raises(wb.UsageError, match=message):
        compared(Port(base("llama")), names=names)


def test_a_port_is_held_against_a_checkpoint_and_may_be_a(checkpoint):
    port = Port(base("llama"), "interleaved")
    result = wb.compare("dtype=fp32", port, model=checkpoint, prompts=["A harbour"], new_tokens=2)
    assert culprit(result) == ("b", "model.layers.0.self_attn")
    with pytest.raises(wb.UsageError, match="For a port, use compare"):
        wb.audit(port, model=checkpoint)
    assert (
        wb.compare(Port(base("llama")), variant("llama", "bfloat16"), **ASK).verdict.status
        == "agree"
    )


def test_one_port_is_held_against_another():
    fused = nn.Sequential(Port(base("llama"), "fused"))
    assert wb.compare(Port(base("llama")), fused, **ASK).verdict.status == "agree"
    fused[0].layers[2].ffn.act = F.relu
    assert culprit(wb.compare(Port(base("llama")), fused, **ASK)) == ("b", "layers.2.ffn")


class SplitGpt2(nn.Module):
    """Of a model that has q, k and v fused and transposed, with biases and a tied head."""

    def __init__(self, model):
        super().__init__()
        own = copy.deepcopy(model.transformer)
        self.words, self.places, self.last = own.wte, own.wpe, own.ln_f
        for n, block in enumerate(own.h):
            parts = nn.ModuleDict(
                {
                    "first": block.ln_1,
                    "second": block.ln_2,
                    "out": block.attn.c_proj,
                    "ffn": block.mlp,
                }
            )
            for name, weight, bias in zip(
                "qkv", block.attn.c_attn.weight.chunk(3, 1), block.attn.c_attn.bias.chunk(3)
            ):
                parts[name] = nn.Linear(64, 64)
                parts[name].load_state_dict({"weight": weight.T, "bias": bias})
            self.add_module(f"block{n}", parts)

    def forward(self, ids):
        x = self.words(ids) + self.places(torch.arange(ids.shape[1]))
        for block in (self.block0, self.block1, self.block2):
            h = block.first(x)
            qkv = (block[name](h).unflatten(-1, (4, -1)).transpose(1, 2) for name in "qkv")
            x = x + block.out(
                F.scaled_dot_product_attention(*qkv, is_causal=True).transpose(1, 2).flatten(2)
            )
            x = x + block.ffn(block.second(x))
        return self.last(x) @ self.words.weight.T


def test_a_port_may_split_what_the_model_fuses():
    model = tiny_model("gpt2")
    port = SplitGpt2(model).eval()
    assert wb.compare(model, port, **ASK).verdict.status == "agree"
    port.block1.v.bias.data.zero_()
    verdict = wb.compare(model, port, **ASK).verdict
    assert (verdict.module, verdict.kind) == ("transformer.h.1.attn.c_attn", "weights")
    assert verdict.own_module == "block1.q + block1.k + block1.v"


def test_another_model_is_no_port():
    with pytest.raises(wb.UsageError, match="share no weight"):
        compared(nn.Sequential(nn.Embedding(256, 24), nn.Linear(24, 256)))
    with pytest.raises(wb.UsageError, match="whole traces"):
        compared(Port(base("llama")), level="fingerprint")
