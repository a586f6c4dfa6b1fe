"""Cases that test the verdict's logic, as opposed to the finding of one faulty module.

Each kind has faults that must not get `agree`, and healthy twins that must. All are planted.
"""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any

import torch
from tokenizers import normalizers
from torch import nn

import workbench as wb
from benchmarks.cases import Built, Case
from benchmarks.models import prompts
from benchmarks.parts import change_output
from benchmarks.tiny import byte_tokenizer, tiny_model
from workbench.metrics.findings import Code, Pattern
from workbench.replay.results import Reason
from workbench.runner.sides import Side

FP32, BF16 = torch.float32, torch.bfloat16
MLP, ATTENTION = "model.layers.1.mlp", "model.layers.1.self_attn"
GAP = (
    "gap"  # in place of a kind: no module can be proved wrong, and the verdict must not be `agree`
)
KINDS: dict[str, Case] = {}
_GLM = {"n_routed_experts": 8, "first_k_dense_replace": 1, "partial_rotary_factor": 0.5}


def case(kind: str | None = None, pattern: Pattern = (), dtypes: tuple[Any, ...] = (FP32,)) -> Any:
    """With no `kind`, the pair is healthy. The function takes B's dtype."""

    def register(build: Callable[[torch.dtype], Built]) -> None:
        for dtype in dtypes:
            name = f"{build.__name__}/{str(dtype).removeprefix('torch.')}"
            KINDS[name] = Case(name, "kinds", partial(build, dtype), kind, pattern, logic=True)

    return register


def both(kind: str | None = None, pattern: Pattern = ()) -> Any:
    return case(kind, pattern, (FP32, BF16))


def build(family: str = "llama", **settings: Any) -> Any:
    model = tiny_model(family, **{"tie_word_embeddings": False, **settings}).requires_grad_(False)
    table = model.get_input_embeddings().weight
    table.copy_(torch.randn(table.shape, generator=torch.Generator().manual_seed(0)))
    return model


def twin(model: Any, dtype: torch.dtype) -> Any:
    other = copy.deepcopy(model)
    for weight in other.parameters():
        weight.data = weight.data.to(dtype)
    other.workbench_labels = ["planted: a test of the verdict"]
    return other


def pair(dtype: torch.dtype, family: str = "llama", **settings: Any) -> tuple[Any, Any]:
    a = build(family, **settings)
    return a, twin(a, dtype)


def asked(a: Any, b: Any, culprit: str | None = None, **options: Any) -> Built:
    return Built(a, b, {"prompts": prompts("llama"), **options}, culprit)


def saved(a: Any, b: Any, **options: Any) -> tuple[wb.Trace, wb.Trace]:
    first = wb.capture(a, **{"prompts": prompts("llama"), "new_tokens": 4, **options})
    return first, wb.capture(b, follow=first, repeats=options.get("repeats", 1))


def on_logits(model: Any, change: Callable[[Any], Any]) -> None:
    model.register_forward_hook(
        lambda _, __, out: type(out)(**{**out, "logits": change(out.logits)})
    )


# Sites that cannot be judged alone


class Renamed(nn.Module):
    def __init__(self, mlp: Any, activation: Any = nn.functional.silu) -> None:
        super().__init__()
        self.gate, self.up, self.down = mlp.gate_proj, mlp.up_proj, mlp.down_proj
        self.activation = activation

    def forward(self, x: Any) -> Any:
        return self.down(self.activation(self.gate(x)) * self.up(x))


def renamed(model: Any, activation: Any = nn.functional.silu) -> Any:
    model.set_submodule(MLP, Renamed(model.get_submodule(MLP), activation))
    return model


@both()
def renamed_in_b(dtype: Any) -> Built:
    a, b = pair(dtype)
    return asked(a, renamed(b))


@both()
def own_module_in_both(dtype: Any) -> Built:
    return asked(*(renamed(model, torch.tanh) for model in pair(dtype)))


@both("arithmetic")
def renamed_and_wrong(dtype: Any) -> Built:
    a, b = pair(dtype)
    return asked(a, renamed(b, torch.relu), MLP)


@both("arithmetic")
def own_module_wrong_in_b(dtype: Any) -> Built:
    a, b = pair(dtype)
    return asked(renamed(a), renamed(b, torch.relu), MLP)


def padded(model: Any) -> Any:
    """The MLP is 32 channels wider, and they hold zeros."""
    mlp = model.get_submodule(MLP)
    for linear, pad in (
        (mlp.gate_proj, (0, 0, 0, 32)),
        (mlp.up_proj, (0, 0, 0, 32)),
        (mlp.down_proj, (0, 32)),
    ):
        linear.weight = nn.Parameter(nn.functional.pad(linear.weight, pad))
    return model


@both()
def another_size(dtype: Any) -> Built:
    a, b = pair(dtype)
    return asked(a, padded(b))


@case(GAP)
def another_size_and_wrong(dtype: Any) -> Built:
    a, b = pair(dtype)
    change_output(padded(b).get_submodule(MLP).up_proj, lambda y: 1.2 * y)
    return asked(a, b)


@case(GAP, (Reason.NONFINITE_REFERENCE,))
def nan_in_the_reference(dtype: Any) -> Built:
    a = build(rms_norm_eps=0.0)
    a.model.embed_tokens.weight[prompts("llama")[0][3]] = 0
    b = twin(a, dtype)
    for model, guard in ((a, 0.0), (b, 0.5)):
        change_output(model.model.layers[0].input_layernorm, partial(torch.nan_to_num, nan=guard))
    return asked(a, b, prompts=prompts("llama")[:1])


def marked_unreplayable(a: Any, b: Any) -> Built:
    trace = saved(a, b)[1]
    modules = [
        dataclasses.replace(m, replayable=m.name != ATTENTION) for m in trace.manifest.modules
    ]
    trace.manifest = dataclasses.replace(trace.manifest, modules=tuple(modules))
    vars(trace).pop("modules", None)
    return Built(a, trace, {})


@both()
def unreplayable_and_right(dtype: Any) -> Built:
    return marked_unreplayable(*pair(dtype))


@case(GAP)
def unreplayable_and_wrong(dtype: Any) -> Built:
    a, b = pair(dtype)
    b.get_submodule(ATTENTION).scaling *= 1.5
    return marked_unreplayable(a, b)


# The sum


@case(GAP, (Code.UNEXPLAINED,), (BF16,))
def many_faults_under_the_floor(dtype: Any) -> Built:
    a, b = pair(dtype, num_hidden_layers=6)
    for name, module in b.named_modules():
        if name.endswith(("_proj", "norm", "act_fn", "lm_head")):
            change_output(module, lambda y: y * 1.008)
    return asked(a, b)


@both("arithmetic", ("batch",))
def rope_depends_on_the_batch(dtype: Any) -> Built:
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 8.0}
    a, b = pair(dtype, max_position_embeddings=16, rope_parameters=rope)
    return asked(Side(wb.Config(batch=1), a), b, "model.rotary_emb", prompts=prompts("llama")[::-1])


# Kernels that write in place


@both("arithmetic")
def logits_negated_in_place(dtype: Any) -> Built:
    a, b = pair(dtype)
    on_logits(b, lambda x: (x.data.neg_(), x)[1])
    return asked(a, b, "")


@both()
def right_in_place(dtype: Any) -> Built:
    a, b = pair(dtype)
    mlp = b.get_submodule(MLP)

    def forward(x: Any) -> Any:
        up = mlp.up_proj(x)
        up.data.mul_(mlp.act_fn(mlp.gate_proj(x)))
        return mlp.down_proj(up)

    mlp.forward = forward
    return asked(a, b)


# The run that the user has


def miscompiling(graph: Any, _: Any) -> Any:
    for node in graph.graph.nodes:
        node.target = torch.relu if node.target is nn.functional.silu else node.target
        node.kwargs = {} if node.target is torch.relu else node.kwargs
    graph.recompile()
    return graph.forward


@case("arithmetic")
def one_module_miscompiled(dtype: Any) -> Built:
    a, b = pair(dtype)
    b.set_submodule(MLP, torch.compile(b.get_submodule(MLP), backend=miscompiling))
    return asked(a, b, MLP)


@case()
def one_module_compiled(dtype: Any) -> Built:
    a, b = pair(dtype)
    b.set_submodule(MLP, torch.compile(b.get_submodule(MLP), backend="eager"))
    return asked(a, b)


@both(GAP, (Code.OTHER_WITHOUT_HOOKS,))
def wrong_only_without_hooks(dtype: Any) -> Built:
    a, b = pair(dtype)
    linear = b.get_submodule(MLP).down_proj
    inner = linear.forward
    linear.forward = lambda x: inner(x) * (1 if linear._forward_hooks else 2)
    return asked(a, b)


def with_own_inputs(model: Any, change: Callable[[Any], Any]) -> Any:
    inner = model.prepare_inputs_for_generation

    @wraps(inner, assigned=())
    def prepare(*args: Any, **kwargs: Any) -> Any:
        inputs = inner(*args, **kwargs)
        return {**inputs, "position_ids": change(inputs["position_ids"])}

    model.prepare_inputs_for_generation = prepare
    return model


@case(GAP, (Code.OTHER_WITHOUT_HOOKS,))
def generate_loses_the_positions(dtype: Any) -> Built:
    a, b = pair(dtype)
    return asked(a, with_own_inputs(b, lambda positions: positions - positions[:, :1]))


@both()
def generate_overridden_and_right(dtype: Any) -> Built:
    a, b = pair(dtype)
    return asked(a, with_own_inputs(b, torch.clone))


@case(GAP, (Code.GENERATION,))
def other_generation_settings(dtype: Any) -> Built:
    a, b = pair(dtype)
    b.generation_config.no_repeat_ngram_size = 2
    return asked(a, b)


@case()
def generation_settings_that_do_nothing(dtype: Any) -> Built:
    a, b = pair(dtype)
    b.generation_config.max_new_tokens, b.generation_config.temperature = 99, 0.5
    for model in (a, b):
        model.generation_config.repetition_penalty = 1.1
    return asked(a, b)


@case(GAP, (Code.UNTESTED_SETTING,))
def dropout_left_on(dtype: Any) -> Built:
    a, b = pair(dtype, attention_dropout=0.3)
    return asked(a, b.train())


@case(GAP, (Code.UNTESTED_SETTING,))
def a_batch_of_one_prompt(dtype: Any) -> Built:
    a, b = pair(dtype)
    return asked(a, Side(wb.Config(batch=4), b), prompts=prompts("llama")[:1])


# Routing


def biased(dtype: Any, **settings: Any) -> tuple[Any, Any]:
    a = build("glm4_moe", **_GLM, **settings)
    a.get_submodule(MLP).gate.e_score_correction_bias.copy_(torch.linspace(-0.2, 0.2, 8))
    return a, twin(a, dtype)


@both("arithmetic")
def one_token_misrouted(dtype: Any) -> Built:
    a, b = biased(dtype)

    def misroute(module: Any, args: Any, output: Any) -> Any:
        chosen = output[2].clone()
        chosen[5:6] = output[0].topk(2, largest=False).indices[5:6]
        return (*output[:2], chosen)

    b.get_submodule(MLP).gate.register_forward_hook(misroute)
    return asked(a, b, f"{MLP}.gate")


@both("arithmetic")
def selection_bias_ignored(dtype: Any) -> Built:
    a, b = biased(dtype)
    gate = b.get_submodule(MLP).gate
    unbiased = copy.deepcopy(gate)
    unbiased.e_score_correction_bias.zero_()
    gate.forward = unbiased.forward
    return asked(a, b, f"{MLP}.gate")


@case("arithmetic", dtypes=(BF16,))
def large_selection_bias_rounded(dtype: Any) -> Built:
    a, b = biased(dtype)
    for model in (a, b):
        model.get_submodule(MLP).gate.e_score_correction_bias.add_(40)
    b.get_submodule(MLP).gate.to(dtype)
    return asked(a, b, f"{MLP}.gate")


def long_prompt(length: int = 200) -> list[list[int]]:
    return [torch.randint(3, 256, (length,), generator=torch.Generator().manual_seed(2)).tolist()]


@case(dtypes=(BF16,))
def ties_in_a_grouped_router(dtype: Any) -> Built:
    return asked(*biased(dtype, n_group=4, topk_group=2), prompts=long_prompt())


@case(dtypes=(BF16,))
def ties_in_a_router_that_gives_no_indices(dtype: Any) -> Built:
    settings = {"intermediate_size_mlp": 128, "num_experts_per_tok": 1}
    return asked(*pair(dtype, "llama4_text", **settings), prompts=long_prompt())


# Harm and repeats


@case(GAP)
def decode_collapses_after_a_long_prompt(dtype: Any) -> Built:
    a, b = pair(dtype)
    change_output(b.model.layers[2], lambda y: -y if y.shape[1] == 1 else y)
    return Built(*saved(a, b, prompts=long_prompt(400)), {})


def racing(dtype: Any, bad_run: int | None) -> tuple[Any, Any]:
    a, b = pair(dtype)
    noise, prefills = torch.Generator().manual_seed(0), itertools.count()
    change_output(
        b.model.layers[0].self_attn.k_proj,
        lambda y: y * (1 + 2e-7 * torch.randn(y.shape, generator=noise)),
    )
    change_output(
        b.get_submodule(MLP).up_proj,
        lambda y: y / 2 if y.shape[1] > 1 and next(prefills) == bad_run else y,
    )
    return a, b


@case("nondeterminism")
def race_behind_noise(dtype: Any) -> Built:
    return asked(*racing(dtype, 2), f"{MLP}.up_proj", repeats=3)


@case("nondeterminism")
def race_behind_noise_with_no_weights(dtype: Any) -> Built:
    return Built(*saved(*racing(dtype, 1), repeats=3), {}, f"{MLP}.up_proj")


@case()
def noise_alone(dtype: Any) -> Built:
    return asked(*racing(dtype, None), repeats=3)


# What a module adds


def massive(dtype: Any, size: float) -> tuple[Any, Any]:
    a = build()
    a.model.embed_tokens.weight[:, 9] = size
    for name, weight in a.named_parameters():
        if "norm" in name:
            weight.mul_(size / 8)[9] = 0
    return a, twin(a, dtype)


@both("arithmetic")
def branch_halved_behind_a_massive_channel(dtype: Any) -> Built:
    (a, b), kept = massive(dtype, 2000), []
    b.get_submodule(MLP).register_forward_hook(lambda module, args, y: kept.append(y))
    change_output(b.model.layers[1], lambda y: y - kept.pop() / 2)
    return asked(a, b, "model.layers.1")


@both("arithmetic")
def mlp_doubled_behind_a_massive_channel(dtype: Any) -> Built:
    a, b = massive(dtype, 20000)
    change_output(b.get_submodule(MLP), lambda y: 2 * y)
    return asked(a, b, MLP)


@both("arithmetic")
def embedding_wrong_behind_a_massive_channel(dtype: Any) -> Built:
    a, b = massive(dtype, 2000)
    change_output(b.model.embed_tokens, lambda y: y.where(y.abs() > 100, 0.8 * y))
    return asked(a, b, "model.embed_tokens")


@both()
def a_massive_channel(dtype: Any) -> Built:
    return asked(*massive(dtype, 2000))


@case("arithmetic", dtypes=(BF16,))
def gentle_soft_cap_dropped(dtype: Any) -> Built:
    a = build("gemma2", final_logit_softcapping=30.0)
    a.lm_head.weight.mul_(5)
    b = twin(a, dtype)
    b.config.final_logit_softcapping = None
    return asked(a, b, "")


class NarrowNorm(nn.Module):
    """It sums squares in the dtype that it is given, one at a time."""

    def forward(self, x: Any) -> Any:
        total = torch.zeros_like(x[..., :1]) + 4096
        for square in x.square().split(1, -1):
            total = total + square
        return x * torch.rsqrt((total - 4096 + 16) / x.shape[-1])


@case("arithmetic", dtypes=(BF16,))
def the_models_own_code_is_wrong_in_16_bits(dtype: Any) -> Built:
    a = build()
    a.model.layers[1].post_attention_layernorm = NarrowNorm()
    return asked(a, twin(a, dtype), "model.layers.1.post_attention_layernorm")


# Conventions


@both()
def logits_centred_through_the_weights(dtype: Any) -> Built:
    a, b = pair(dtype)
    b.lm_head.weight.copy_(a.lm_head.weight - a.lm_head.weight.mean(0))
    return asked(a, b)


@both()
def last_norm_folded_into_the_head(dtype: Any) -> Built:
    a, b = pair(dtype)
    b.lm_head.weight.copy_(a.lm_head.weight * a.model.norm.weight)
    b.model.norm.weight.fill_(1)
    return asked(a, b)


@both()
def logits_normalised(dtype: Any) -> Built:
    a, b = pair(dtype)
    change_output(b.lm_head, lambda y: y.log_softmax(-1))
    return asked(a, b)


@case()
def logits_centred_with_no_weights(dtype: Any) -> Built:
    a, b = pair(dtype)
    change_output(b.lm_head, lambda y: y - y.mean(-1, keepdim=True))
    return Built(*saved(a, b), {})


@case("arithmetic")
def logits_shifted_before_a_soft_cap(dtype: Any) -> Built:
    a, b = pair(dtype, "gemma2", final_logit_softcapping=5.0)
    change_output(b.lm_head, lambda y: y + 2)
    return asked(a, b, "lm_head")


def with_heads_swapped(model: Any) -> Any:
    """The two KV heads trade places, each with its two query heads."""
    attention = model.get_submodule(ATTENTION)
    for name, axis in (("q_proj", 0), ("k_proj", 0), ("v_proj", 0), ("o_proj", 1)):
        weight = attention.get_submodule(name).weight
        weight.copy_(weight.roll(weight.shape[axis] // 2, axis))
    return model


@both()
def heads_permuted_throughout(dtype: Any) -> Built:
    a, b = pair(dtype)
    return asked(a, with_heads_swapped(b))


@both("arithmetic")
def a_fault_beside_permuted_heads(dtype: Any) -> Built:
    a, b = pair(dtype)
    change_output(with_heads_swapped(b).model.layers[2].mlp.up_proj, lambda y: 1.1 * y)
    return asked(a, b, "model.layers.2.mlp.up_proj")


@both()
def residual_rescaled(dtype: Any) -> Built:
    a, b = pair(dtype)
    for name, module in b.named_modules():
        if name.endswith(("embed_tokens", "o_proj", "down_proj")):
            module.weight.mul_(0.25)
    return asked(a, b)


@both("arithmetic")
def many_faults_that_do_little_harm(dtype: Any) -> Built:
    a = build()
    for layer in a.model.layers:
        layer.self_attn.q_proj.weight.mul_(2**-8)  # the attention is nearly flat
    b = twin(a, dtype)
    for layer in b.model.layers:
        change_output(layer.self_attn.q_proj, lambda y: 1.5 * y)
    return asked(a, b, "model.layers.0.self_attn.q_proj")


# Inputs


def with_normaliser(dtype: Any, normaliser: Any) -> Built:
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normaliser
    return asked(*pair(dtype), prompts=["Caf\u00e9 number 42,  Main Street"], tokenizer=tokenizer)


@case(GAP)
def spaces_dropped(dtype: Any) -> Built:
    return with_normaliser(dtype, normalizers.Replace(" ", ""))


@case(GAP)
def a_digit_dropped(dtype: Any) -> Built:
    return with_normaliser(dtype, normalizers.Replace("4", ""))


@case()
def lower_cased_and_tidied(dtype: Any) -> Built:
    steps = [normalizers.BertNormalizer(lowercase=True), normalizers.Replace("  ", " ")]
    return with_normaliser(dtype, normalizers.Sequence(steps))


def kind_cases() -> Iterator[Case]:
    return iter(KINDS.values())
