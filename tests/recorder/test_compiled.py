"""Models under torch.compile, recorded by their matmuls. Every fault is planted."""

import pytest
import torch
from torch import nn
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

import workbench as wb
from benchmarks.kinds import MLP, miscompiling, pair
from benchmarks.models import variant
from benchmarks.tiny import tiny_model
from tests.conftest import IDS, gap_codes
from workbench.metrics.findings import Code

pytestmark = pytest.mark.slow
ASK = {"prompts": IDS[:1], "new_tokens": 2}
NORM = "model.layers.1.post_attention_layernorm"


@pytest.fixture(autouse=True)
def no_graphs():
    torch.compiler.reset()


def whole(model, backend):
    return torch.compile(model, backend=backend)


def in_place(model, backend):
    model.compile(backend=backend)
    return model


def by_region(model, backend):
    for layer in model.model.layers:
        layer.compile(backend=backend)
    return model


def one_forward(model, backend):
    model.forward = torch.compile(model.forward, backend=backend)
    return model


def wrong_when_compiled(kind, factor):
    class Wrong(kind):
        def forward(self, x):
            return super().forward(x) * (factor if torch.compiler.is_compiling() else 1)

    return Wrong


@pytest.mark.parametrize("compiled", [whole, in_place, by_region, one_forward])
def test_however_it_is_compiled_the_fault_has_a_module_and_a_trigger(compiled):
    a, b = pair(torch.float32)
    verdict = wb.compare(a, compiled(b, miscompiling), **ASK).verdict
    assert (verdict.side, verdict.module) == ("b", "model.layers.0.mlp"), verdict
    assert verdict.trigger == ("compile",)


def test_recording_leaves_the_compiled_logits_as_they_were(checkpoint):
    result = wb.audit("dtype=bf16,compile=inductor,layers=2", model=checkpoint, **ASK)
    assert result.verdict.status == "agree", result
    manifest = result.trace_b.manifest
    assert manifest.detail.compiled and not manifest.detail.overrides
    assert [sequence.unhooked_error for sequence in manifest.sequences] == [0]


def test_a_norm_inside_a_span_is_named_and_leaving_it_uncompiled_is_a_cure_that_ran():
    a, b = pair(torch.float32, num_hidden_layers=2)
    b.get_submodule(NORM).__class__ = wrong_when_compiled(LlamaRMSNorm, 1.2)
    b.model.layers[0].mlp.register_forward_hook(lambda *_: None)  # a user's own
    result = wb.compare(a, whole(b, "eager"), **ASK)
    assert (result.verdict.module, result.verdict.trigger) == (NORM, ("compile",)), result
    assert f"Cure: leave uncompiled: {NORM}" in repr(result.find_cure())


def test_a_nan_in_a_graph_that_cannot_be_broken_is_a_collapse_in_its_span():
    a, b = pair(torch.float32)
    b.get_submodule(MLP).__class__ = wrong_when_compiled(LlamaMLP, torch.nan)
    verdict = wb.compare(a, torch.compile(b, backend="eager", fullgraph=True), **ASK).verdict
    assert (verdict.status, verdict.trigger) == ("collapse", ("compile",))
    assert f"from the output of {MLP}.down_proj to the input of model.layers.2" in verdict.summary


def test_a_fault_that_does_not_need_the_compiler_has_no_such_trigger():
    a, b = pair(torch.float32)
    b.get_submodule(NORM).variance_epsilon = 0.1
    verdict = wb.compare(a, whole(b, "eager"), **ASK).verdict
    assert (verdict.module, verdict.trigger) == (NORM, ()), verdict


def test_a_small_term_of_the_residual_stream_is_not_lost_in_its_span():
    def plant(model):
        mlp = model.get_submodule(MLP)
        mlp.forward = lambda x: LlamaMLP.forward(mlp, x) * 1.03

    a, b = pair(torch.bfloat16, num_hidden_layers=2)
    for model in (a, b):
        model.get_submodule(MLP).down_proj.weight.data /= 16
    plant(b)
    compiled = whole(b, "eager")
    spans_alone = wb.compare(a, wb.capture(compiled, **ASK))
    assert not spans_alone.findings and Code.COMPILED_SPAN in gap_codes(spans_alone, False)
    verdict = wb.compare(a, compiled, **ASK).verdict
    assert (verdict.status, verdict.module, verdict.trigger) == ("diverge", MLP, ()), verdict
    plant(a)
    assert wb.compare(compiled, a, **ASK).verdict.side == "both"


@pytest.mark.parametrize("layer", [0, 1])
def test_a_small_factor_that_only_the_compiled_code_has_is_found(layer):
    a, b = pair(torch.bfloat16, num_hidden_layers=2)
    name = f"model.layers.{layer}.mlp"
    b.get_submodule(name).__class__ = wrong_when_compiled(LlamaMLP, 1.03)
    verdict = wb.compare(a, whole(b, "eager"), prompts=[[*range(3, 60)]], new_tokens=1).verdict
    assert (verdict.status, verdict.side, verdict.trigger) == ("diverge", "b", ("compile",)), (
        verdict
    )


@pytest.mark.parametrize(("length", "module"), [(100, None), (1000, "model.rotary_emb")])
def test_rounded_frequencies_are_judged_as_they_are_uncompiled(length, module):
    a, b = tiny_model("olmo2"), tiny_model("olmo2").half()
    ask = {"prompts": [[3 + n % 200 for n in range(length)]], "new_tokens": 1}
    plain, compiled = (wb.compare(a, side, **ask).verdict for side in (b, whole(b, "eager")))
    assert (compiled.module, compiled.trigger) == (plain.module, ()) == (module, ())


def test_rounded_frequencies_in_a_saved_compiled_trace_do_not_agree():
    ask = {"prompts": [[3 + n % 200 for n in range(1000)]], "new_tokens": 1}
    trace = wb.capture(whole(tiny_model("olmo2").bfloat16(), "eager"), **ask)
    verdict = wb.compare(tiny_model("olmo2"), trace).verdict
    assert verdict.status == "diverge" and "frequencies" in verdict.summary, verdict


def test_a_fault_that_only_the_uncompiled_code_has_is_not_laid_on_the_compiled_side():
    class RightWhenCompiled(LlamaMLP):
        def forward(self, x):
            return super().forward(x) * (1 if torch.compiler.is_compiling() else -3)

    a, b = pair(torch.float32, num_hidden_layers=2)
    b.get_submodule(MLP).__class__ = RightWhenCompiled
    result = wb.compare(a, whole(b, "eager"), **ASK)
    assert not result.findings, result


def test_experts_are_recorded_uncompiled_and_a_compiler_that_breaks_them_does_not_agree():
    def negated(graph, _):
        for node in graph.graph.nodes:
            node.target = torch.neg if node.target is nn.functional.softmax else node.target
            node.args, node.kwargs = (
                (node.args[:1], {}) if node.target is torch.neg else (node.args, node.kwargs)
            )
        graph.recompile()
        return graph.forward

    a, b = variant("mixtral"), variant("mixtral")
    result = wb.compare(a, whole(b, negated), **ASK)
    assert not result.trace_b.manifest.detail.compiled
    assert result.verdict.status == "inconclusive" and result.gaps[0].matters, result


def test_an_unknown_back_end_is_refused(checkpoint):
    with pytest.raises(wb.UsageError, match="inductor"):
        wb.capture("compile=inductr", model=checkpoint, **ASK)
