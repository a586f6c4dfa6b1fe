"""The decisions of a triage and of a cure, on a fake engine that behaves as vLLM does on a GPU."""

import itertools
import math
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import workbench as wb
from benchmarks.models import base, prompts
from workbench.config.conditions import CONDITIONS
from workbench.crosschecks.scored import Scored
from workbench.engines.common.batches import unhooked_error
from workbench.engines.common.sketches import in_use
from workbench.engines.task import Task
from workbench.engines.vllm import arguments, reductions
from workbench.metrics.findings import Code, Finding
from workbench.runner.capabilities import Capabilities
from workbench.runner.sides import Side, read_sides
from workbench.search import switches, triage
from workbench.search.changes import allowed_conditions
from workbench.search.engine_runs import Ahead
from workbench.search.probes import probe_prompts
from workbench.search.reduction import most_starts
from workbench.trace.archive import _by_batch
from workbench.trace.schema import LOGPROBS, Detail, Outcome
from workbench.verdict.rules import Gap
from workbench.verdict.trigger import trigger_sentence

COMMAND = (
    "VLLM_USE_DEEP_GEMM=0 vllm serve org/model -tp 2 --dtype half --kv-cache-dtype fp8 --seed 1 "
    "--max-num-seqs 8 --block-size 32 --no-enforce-eager --max-model-len 512 --port 1"
)
SIDE = wb.Config.parse(COMMAND)
SETTINGS = reductions.reducible(SIDE)
ON_BY_DEFAULT = ["compile", "cuda_graphs"]
CULPRIT = "model.layers.1.mlp.down_proj"
MTP = """-sc '{"method": "mtp", "num_speculative_tokens": 2}'"""
GROSS, SLIGHT = "shows in the logprobs", "shows only in the module"


@pytest.fixture(scope="module")
def sound():
    return wb.compare(base("llama"), base("llama"), prompts=prompts("llama"), new_tokens=0)._case


class FakeEngine:
    """`fault(pairs, conditions)` gives GROSS, SLIGHT, a failed `Outcome`, or nothing."""

    def __init__(self, sound, fault, capture_crashes=False, logprob_gaps=()):
        self.sound, self.fault = sound, fault
        self.capture_crashes, self.logprob_gaps = capture_crashes, list(logprob_gaps)

    def run(self, config, task):
        sets, is_logprobs = [tuple(s) for s in task.conditions], task.level == LOGPROBS
        assert is_logprobs or not arguments.capture_changes(config)
        allowed = allowed_conditions(config)
        met = [tuple(name for name in names if name in allowed) for names in sets]
        faults = {names: self.fault(config.pairs(), names) for names in met}
        crashes = [(names, f) for names, f in faults.items() if isinstance(f, Outcome)]
        if self.capture_crashes and not is_logprobs:
            crashes = [
                ((), Outcome("failed", "runtime", "RuntimeError: a hook", exception="RuntimeError"))
            ]
        under, outcome = crashes[0] if crashes else ((), Outcome())
        manifest = SimpleNamespace(
            outcome=outcome,
            detail=Detail(),
            effective={"conditions": "+".join(under)},
            sequences=[SimpleNamespace(conditions=names) for names in met],
        )
        return SimpleNamespace(
            failed=bool(crashes), manifest=manifest, is_logprobs=is_logprobs, faults=faults
        )

    def judge(self, side, trace):
        shown = (GROSS,) if trace.is_logprobs else (GROSS, SLIGHT)
        outcomes = {names: fault not in shown for names, fault in trace.faults.items()}
        found = [Finding("b", None if trace.is_logprobs else CULPRIT, "arithmetic", "is off")]
        found *= not all(outcomes.values())
        met = tuple(name for name in CONDITIONS if any(name in names for names in outcomes))
        evidence = replace(
            self.sound.evidence,
            status="failed" if trace.failed else "diverge" if found else "agree",
            findings=found,
            gaps=self.logprob_gaps * trace.is_logprobs,
            scored={"b": Scored(found, (), outcomes, 0, 0)} if trace.is_logprobs else {},
            tested=replace(self.sound.evidence.tested, conditions=met),
        )
        return replace(
            self.sound, seen=SimpleNamespace(b=trace, traces={"b": trace}), evidence=evidence
        )


@pytest.fixture
def search(sound, monkeypatch):
    def run(fault, command=COMMAND, budget=None, ahead=Ahead.NOTHING, events=None, **options):
        engine, events = FakeEngine(sound, fault, **options), [] if events is None else events

        @contextmanager
        def session(side, title):
            events.append("start")
            yield SimpleNamespace(run=lambda task: engine.run(side.config, task))
            events.append("end")

        def judge(side, trace):
            events.append("judge")
            return engine.judge(side, trace)

        monkeypatch.setattr(Side, "session", session)
        side = Side(wb.Config.parse(command))
        case, found = triage.Search(side, Task([[1]], 1), judge, budget, ahead).run()
        return case.evidence, found

    return run


def has(pairs, key):
    if key in ON_BY_DEFAULT:
        return pairs.get(key) != "off"
    return pairs.get(key) == SIDE.pairs()[key]


def needs(*keys, under=(), size=GROSS):
    return lambda pairs, met: all(has(pairs, k) for k in keys) and {*under} <= {*met} and size


def resumed_prefill(size):
    return lambda pairs, met: bool({"prefix_cache", "chunked_prefill"} & {*met}) and size


def test_what_makes_it_fit_is_never_taken_away():
    assert len(SETTINGS) == 9 and "arg.max_model_len" not in SETTINGS
    assert reductions.reducible(wb.Config.parse("vllm serve m")) == ON_BY_DEFAULT
    assert reductions.reducible(wb.Config.parse("vllm serve m --enforce-eager")) == []


@pytest.mark.parametrize(
    "flags",
    ["", "--no-enforce-eager", MTP, f"--enforce-eager {MTP}", "-O3"],
)
def test_a_command_that_hooks_cannot_follow_still_reaches_its_modules(search, flags):
    command = f"vllm serve m {flags}"
    evidence, _ = search(needs(size=SLIGHT), command)
    assert (evidence.status, evidence.findings[0].module) == ("diverge", CULPRIT)
    assert evidence.trigger == ()
    evidence, found = search(lambda *_: None, command)
    assert (evidence.status, len(found.starts), found.failing) == ("agree", 2, None)
    assert not evidence.scored and [gap.matters for gap in evidence.gaps] == [False]
    assert evidence.tested.conditions == CONDITIONS


def test_a_healthy_eager_command_takes_one_start(search):
    evidence, found = search(lambda *_: None, "vllm serve m --enforce-eager")
    assert (evidence.status, len(found.starts), evidence.gaps) == ("agree", 1, [])


@pytest.mark.parametrize(
    "options",
    [
        {"budget": 1},
        {"capture_crashes": True},
        {"logprob_gaps": [Gap(Code.UNRECORDED, "speculative_config in B", "no draft", "")]},
    ],
)
def test_right_logprobs_alone_do_not_agree(search, options):
    evidence, found = search(lambda *_: None, f"vllm serve m {MTP}", **options)
    assert (evidence.status, found.failing) == ("inconclusive", None)


def test_the_stand_ins_leave_the_mode_and_the_context_as_a_gpu_has_them():
    defaults = arguments.standin_arguments(1, {"max_position_embeddings": 8192})
    assert arguments.standin_arguments(1, {})["max_model_len"] is None
    assert defaults["max_model_len"] == -1 and "enforce_eager" not in defaults


@pytest.mark.parametrize(
    ("flags", "changes", "apart_on_a_cpu"),
    [
        ("", {"cuda_graphs": "off"}, False),
        ("-cc.cudagraph_mode=NONE", {}, False),
        ("-cc.mode=1", {"compile": "off", "cuda_graphs": "off"}, True),
        (f"--enforce-eager {MTP}", {"arg.speculative_config": None}, True),
    ],
)
def test_capture_keeps_compilation_where_it_can(flags, changes, apart_on_a_cpu):
    assert arguments.capture_changes(wb.Config.parse(f"vllm serve m {flags}")) == changes
    assert arguments.needs_own_start(changes, standins=False) == bool(changes)
    assert arguments.needs_own_start(changes, standins=True) == apart_on_a_cpu


@pytest.mark.parametrize("key", SETTINGS)
def test_any_one_of_nine_settings_is_found_by_bisection(search, key):
    evidence, found = search(needs(key))
    assert evidence.trigger == (key.rpartition(".")[2],)
    assert evidence.findings[0].module == (None if key == "cuda_graphs" else CULPRIT)
    assert len(found.starts) <= most_starts(9) == 8
    failing, working = (wb.Config.parse(text).pairs() for text in (found.failing, found.working))
    changed = {name for name in failing | working if failing.get(name) != working.get(name)}
    assert changed <= {"arg.enforce_eager", "arg.compilation_config"} or changed == {key}
    assert changed


def test_settings_that_fail_only_together_are_all_named(search):
    for keys in itertools.combinations(SETTINGS, 2):
        evidence, found = search(needs(*keys, under=["batching"]))
        assert set(evidence.trigger) == {"batching", *(key.rpartition(".")[2] for key in keys)}
        assert len(found.starts) <= 2 * most_starts(8)


def test_a_fault_that_nothing_cures_has_no_trigger(search):
    evidence, found = search(needs())
    assert (evidence.trigger, found.working, len(found.starts)) == ((), None, 2)
    assert trigger_sentence(evidence) is None


@pytest.mark.parametrize("size", [GROSS, SLIGHT])
def test_a_condition_that_the_command_rules_out_is_never_the_trigger(search, size):
    evidence, found = search(resumed_prefill(size), f"{COMMAND} --no-enable-prefix-caching")
    assert evidence.trigger == found.conditions == ("chunked_prefill",)
    assert evidence.tested.conditions == ("batching", "chunked_prefill")
    assert all("--no-enable-prefix-caching" in start.command for start in found.starts)
    assert "--no-enable-chunked-prefill" in found.working


@pytest.mark.parametrize("size", [GROSS, SLIGHT])
def test_where_either_of_two_conditions_is_enough_both_are_switched_off(search, size):
    evidence, found = search(resumed_prefill(size))
    assert evidence.trigger == ("prefix_cache", "chunked_prefill")
    assert allowed_conditions(wb.Config.parse(found.working)) == ("batching",)
    assert evidence.tested.conditions == CONDITIONS


def test_a_crash_under_either_of_two_conditions_names_both(search):
    evidence, found = search(
        resumed_prefill(Outcome("failed", "runtime", "IndexError: 0", exception="IndexError"))
    )
    assert (evidence.status, evidence.trigger) == ("failed", ("prefix_cache", "chunked_prefill"))
    assert allowed_conditions(wb.Config.parse(found.working)) == ("batching",)


def test_a_trigger_that_a_later_start_refutes_is_not_named(search):
    def with_the_cache_off_too(pairs, met):
        return ("prefix_cache" in met or "arg.enable_prefix_caching" in pairs) and GROSS

    def only_smaller_without(key):
        return lambda pairs, met: GROSS if has(pairs, key) else SLIGHT

    for fault in (with_the_cache_off_too, *map(only_smaller_without, ["dtype", "compile"])):
        evidence, found = search(fault)
        assert (evidence.trigger, found.working) == ((), None)
        assert evidence.findings[0].module == CULPRIT


def test_switching_a_condition_off_can_be_the_trigger(search):
    def unchunked(pairs, met):
        return "arg.enable_chunked_prefill" in pairs and GROSS

    evidence, _ = search(unchunked, "vllm serve m --no-enable-chunked-prefill")
    assert evidence.trigger == ("enable_chunked_prefill",)


def test_running_out_of_memory_is_not_the_same_failure(search):
    def fault(pairs, met):
        if "tp" not in pairs:
            return Outcome(
                "failed",
                "load",
                "OutOfMemoryError: CUDA out of memory",
                exception="OutOfMemoryError",
            )
        return "kv_cache_dtype" in pairs and Outcome(
            "failed", "load", "KeyError: 'k_scale'", exception="KeyError"
        )

    assert search(fault)[0].trigger == ("kv_cache_dtype",)


@pytest.mark.parametrize("size", [None, GROSS, SLIGHT])
@pytest.mark.parametrize("command", [COMMAND, "vllm serve m --enforce-eager"])
def test_for_a_replay_on_a_named_gpu_each_engine_ends_first(search, command, size):
    events = []
    evidence, found = search(resumed_prefill(size), command, ahead=Ahead.CAPTURES, events=events)
    assert (evidence, found) == search(resumed_prefill(size), command)
    assert events.count("start") == len(found.starts)
    assert all(after == "end" for event, after in itertools.pairwise(events) if event == "start")


def test_by_default_an_engine_ends_once_nothing_more_can_be_asked_of_it(search):
    events = []
    search(lambda *_: None, "vllm serve m", ahead=Ahead.LOGPROBS, events=events)
    assert events == ["start", "end", "judge", "start", "judge", "end"]
    alone = "--max-num-seqs 1 --no-enable-prefix-caching --no-enable-chunked-prefill"
    search(lambda *_: None, f"vllm serve m {alone}", events=(events := []))
    assert events == ["start", "end", "judge"] * 2


def either_setting(pairs, met):
    return (has(pairs, "tp") or has(pairs, "arg.block_size")) and GROSS


@pytest.mark.parametrize(
    ("fault", "budget", "sentence"),
    [
        (needs("tp"), None, "Trigger: `tp=2`. Without `tp` the output is right."),
        (
            needs("cuda_graphs", under=["batching"]),
            None,
            "Trigger: `cuda_graphs` and `batching` together. With `cuda_graphs=off` the "
            "output is right.",
        ),
        (
            resumed_prefill(GROSS),
            None,
            "Trigger: `prefix_cache` or `chunked_prefill`; either is enough. With "
            "`enable_prefix_caching=false` and `enable_chunked_prefill=false` the output is right.",
        ),
        (
            either_setting,
            None,
            "Trigger: `tp=2` or `block_size=32`; either is enough. Without `tp` and without "
            "`block_size` the output is right.",
        ),
        (
            either_setting,
            5,
            "Trigger: `tp=2`. Without `tp` the smallest failing command is right; no run showed "
            "that of the whole command.",
        ),
        (needs(under=["batching"]), 1, "Trigger: `batching`. Each prompt alone is right."),
    ],
)
def test_the_wording_of_a_trigger_claims_only_what_ran(search, fault, budget, sentence):
    assert trigger_sentence(search(fault, budget=budget)[0]) == sentence


def test_a_spent_budget_or_ctrl_c_keeps_what_was_learned(search):
    def interrupted(pairs, met):
        if "dtype" not in pairs and "tp" in pairs:
            raise KeyboardInterrupt
        return fault(pairs, met)

    fault = needs("tp", under=["batching"])
    for is_wrong, budget, why in ((fault, 3, "budget of 3"), (interrupted, None, "interrupted")):
        evidence, found = search(is_wrong, budget=budget)
        assert why in found.stopped and len(found.starts) == 3
        assert evidence.trigger == ("batching",) and "--seed" not in found.failing


@pytest.mark.parametrize("size", [0.0, 1e-7, 1.0])
def test_the_same_logits_with_hooks_and_without_are_not_apart(size):
    logits = size * torch.linspace(-1, 1, 256)
    logits[7] = -math.inf
    best = [(token, float(logits.log_softmax(-1)[token])) for token in (255, 200, 100, 7)]
    assert unhooked_error(logits, best) < 1e-6
    assert unhooked_error(logits, [(255, best[0][1] - 1), *best[1:]]) > 0.1


def test_a_stage_of_a_pipeline_answers_only_for_the_weights_that_it_uses():
    kinds = {"model.embed_tokens": "embedding", "model.norm": "norm", "lm_head": "head"}
    held = [SimpleNamespace(names=(name,), kind=kind) for name, kind in kinds.items()]
    assert in_use(held, {"model.norm"}) == held[1:]


@pytest.mark.parametrize(
    ("flags", "ran", "kind", "kernel", "trigger", "first"),
    [
        (
            "--kv-cache-dtype fp8",
            "fp8",
            "quantization",
            "flash_attn",
            (),
            {"kv_cache_dtype": "auto"},
        ),
        ("", "fp8", "quantization", "flash_attn", (), {"kv_cache_dtype": "bfloat16"}),
        ("", "auto", "arithmetic", "flash_attn", (), {"attention": "flashinfer"}),
        ("", "auto", "arithmetic", "MarlinLinearKernel", (), {"kernel": "exllama"}),
        ("-tp 2", "auto", "sharding", "MarlinLinearKernel", (), {"tp": "1"}),
        ("", "auto", "arithmetic", None, (), {"arg.max_num_seqs": "1"}),
        ("--block-size 32", "auto", "arithmetic", None, ("block_size",), {"arg.block_size": None}),
    ],
)
def test_a_cure_first_tries_what_the_verdict_implicates(
    sound, monkeypatch, flags, ran, kind, kernel, trigger, first
):
    """B is vLLM on a GPU, and A is another engine."""
    monkeypatch.setattr(switches, "capabilities", lambda: Capabilities(("H100", "H100")))
    module = replace(sound.seen.b.modules[CULPRIT], kernel=kernel, leaf=kernel != "flash_attn")
    effective = {"engine": "vllm", "dtype": "bfloat16", "kv_cache_dtype": ran}
    requests = [SimpleNamespace(conditions=("batching",))]
    manifest = SimpleNamespace(effective=effective, sequences=requests)
    b = SimpleNamespace(manifest=manifest, modules={CULPRIT: module}, is_logprobs=False)
    case = replace(
        sound,
        seen=SimpleNamespace(traces={"a": sound.seen.a, "b": b}),
        sides={**sound.sides, "b": Side(wb.Config.parse(f"vllm serve m {flags}"))},
        evidence=replace(
            sound.evidence, findings=[Finding("b", CULPRIT, kind, "")], trigger=trigger
        ),
    )
    assert switches.Switches(case, "b").all()[0] == first


def test_our_prompts_follow_the_users_and_fit_the_context(checkpoint):
    (side,) = read_sides(["dtype=fp32,arg.max_model_len=140"], checkpoint)
    found = probe_prompts(side, ["Mine"], 8)
    assert found[0] == "Mine" and len(found) == 4 and len(found[-1]) == 132
    given = [[5] * 150, [6], [7], [8]]
    assert probe_prompts(side, given, 8) == given


def test_steps_that_took_turns_are_put_in_order_of_their_prompts():
    steps = [{"index": n, "batch": batch} for n, batch in enumerate((1, 0, 1, 0))]
    table = {"step": [0, 1, 0, 1, 2, 3], "run": [0] * 6, "order": [0, 1, 2, 3, 4, 5]}
    assert _by_batch(steps, [table]) == {1: 0, 3: 1, 0: 2, 2: 3}
    assert (table["step"], table["order"]) == ([2, 0, 2, 0, 3, 1], [3, 0, 4, 1, 5, 2])


def test_wrong_calls_are_refused(checkpoint):
    with pytest.raises(wb.UsageError, match="budget is 0"):
        wb.triage("dtype=fp32", model=checkpoint, budget=0)
    with pytest.raises(wb.UsageError, match="Unknown condition"):
        wb.Config.parse("engine=vllm,conditions=prefix")
    with pytest.raises(wb.UsageError, match="no serving conditions"):
        wb.audit("conditions=Prefix-Cache", model=checkpoint)


def test_crashes_of_one_type_in_different_functions_are_not_the_same_failure(search):
    def fault(pairs, met):
        where = "load_scales" if "tp" in pairs else "allocate"
        frames = f'Traceback:\n  File "x.py", line 1, in {where}\nValueError'
        crash = Outcome("failed", "load", "ValueError", frames, exception="ValueError")
        return ("tp" not in pairs or "kv_cache_dtype" in pairs) and crash

    assert search(fault)[0].trigger == ("kv_cache_dtype",)
