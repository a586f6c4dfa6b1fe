"""A redacted file holds what is listed, and nothing else. All faults are planted."""

import dataclasses
import json
import shlex
from dataclasses import dataclass, replace

import pytest

import workbench as wb
from benchmarks.models import base, variant
from tests.conftest import byte_tokenizer
from tests.views.test_report import exports
from workbench.crosschecks.scored import Scored
from workbench.metrics.findings import Check, Code
from workbench.search.triage import Start, Triage
from workbench.search.trials import CureSearch, Trial
from workbench.verdict.rules import Gap
from workbench.views import redaction
from workbench.views.comparison import Comparison
from workbench.views.figure import draw_layers
from workbench.views.quotations import Quotations, names_only_modules, without_errors

CULPRIT = "model.layers.1.mlp.up_proj"
PROMPT = "The quokka's merger closes on Friday at noon"


def faulty(prompt):
    broken = variant("llama", "bfloat16")
    broken.get_submodule(CULPRIT).weight.data *= 1.5
    ask = {"prompts": [prompt], "new_tokens": 2, "tokenizer": byte_tokenizer()}
    return wb.compare(base("llama"), broken, **ask)


@pytest.fixture(scope="module")
def result():
    return faulty(PROMPT)


def amended(result, monkeypatch, evidence=(), **fields):
    shown = result._comparison
    evidence = replace(shown.evidence, **dict(evidence))
    monkeypatch.setattr(result, "_comparison", replace(shown, evidence=evidence, **fields))
    return result


def leaves(value):
    """The number of values that can be reached from this one."""
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        value = list(value.values())
    return 1 if isinstance(value, str) or not hasattr(value, "__len__") else sum(map(leaves, value))


@pytest.mark.slow
def test_nothing_in_a_redacted_file_grows_with_the_prompt(result, tmp_path):
    longer = faulty(PROMPT * 5)
    short, long = (one._redacted() for one in (result, longer))
    assert leaves(short) == leaves(long)
    for few, many in zip(*(exports(one, tmp_path, redact=True) for one in (result, longer))):
        assert len(many) < 1.03 * len(few)
    panels = draw_layers(long.profile, ()).axes
    assert len(panels) == 3 and not any(axes.images for axes in panels)
    points = [len(line.get_xdata()) for axes in panels for line in axes.lines]
    assert max(points) == len(long.profile.layers)


def test_redacted_json_keeps_the_verdict_its_reach_and_each_module(result, tmp_path):
    whole, left = (json.loads(result.to_json(tmp_path / "r", r).read_text()) for r in (False, True))
    assert left.keys() == {*whole, "redacted"} and left["verdict"]["module"] == CULPRIT
    reach = {"prompts": 1, "context_length": result.tested.context_length, "generated_length": 2}
    assert left["tested"] == whole["tested"] and reach.items() <= left["tested"].items()
    assert left["settings"] == whole["settings"] and left["unmatched"] == whole["unmatched"]
    for ours, theirs in zip(left["sites"], whole["sites"], strict=True):
        assert ours["state_b"] == theirs["state_b"]
        for column in ("error", "max_abs_a"):  # in full, each would name a token
            assert ours[column] == float(f"{theirs[column]:.2g}")


def test_logprobs_are_given_for_each_set_of_conditions(result, monkeypatch, tmp_path):
    met = ((), (), ("batching",))
    errors, outcomes = ((0.001, 0.002), (0.004,), (0.5, 0.7, 0.9)), {(): True, met[2]: False}
    scored = Scored([], met[2], outcomes, 0.9, 0.05, errors, met)
    amended(result, monkeypatch, {"scored": {"b": scored}})
    assert json.loads(result.to_json(tmp_path / "r", True).read_text())["logprobs"]["b"] == [
        {"conditions": [], "passed": True, "worst": 0.004, "median": 0.002, "allowed": 0.05},
        {"conditions": ["batching"], "passed": False, "worst": 0.9, "median": 0.7, "allowed": 0.05},
    ]


def test_a_field_or_a_column_that_is_added_later_stays_out(result, monkeypatch, tmp_path):
    @dataclass(frozen=True)
    class Later(Gap):
        quoted: str = ""

    row = Comparison._row
    monkeypatch.setattr(Comparison, "_row", lambda *given: {**row(*given), "word": "quokka"})
    amended(
        result,
        monkeypatch,
        {"gaps": [Later(Code.UNRECORDED, "it", "is new", "Wait.", quoted="quokka")]},
    )
    with pytest.raises(TypeError, match="Later is not listed"):
        result._redacted()
    monkeypatch.setitem(redaction._LISTED, Later, redaction._LISTED[Gap])
    assert result.to_json(tmp_path / "r").read_text().count("quokka") > len(result.trace_b.sites)
    assert "quokka" not in repr(result._redacted())
    assert "quokka" not in result.to_json(tmp_path / "r", redact=True).read_text()


def test_no_sentence_repeats_the_prompt_or_an_errors_message(result, monkeypatch, tmp_path):
    evidence = {
        "gaps": [
            Gap(
                Code.UNRECORDED,
                f"the line {PROMPT}",
                "Unsupported: quokka",
                f"Ask {PROMPT!r} again.",
            )
        ],
        "notes": ["Capture failed: KeyError: 'quokka'", f"It began with {PROMPT[:30]}."],
        "checks": [Check("Device", True, "cpu, since on cuda it failed: no quokka")],
    }
    failed = Trial("tp=1", False, None, (PROMPT,), error="ValueError: quokka")
    pasted = Trial("edit", True, None, recipe="llm.generate('quokka')")
    served = "VLLM_USE_V1=1 vllm serve m --chat-template 'a quokka' --max-num-seqs 1 # quokka"
    triage = Triage((Start(served, "wrong"),), served, (), "arg.x=a quokka", f"of {PROMPT}")
    amended(
        result, monkeypatch, evidence, cure=CureSearch(None, (failed, pasted), 2), triage=triage
    )
    for text in exports(result, tmp_path, redact=True):
        assert "quokka" not in text and "closes on" not in text
        assert "KeyError" in text and "ValueError" in text and "--max-num-seqs 1" in text


@pytest.mark.parametrize(
    "text",
    ["alone: sound; prefix_cache: WRONG", "Capture overrode in B: VLLM_X: 0.", "Then: run it."],
)
def test_a_colon_of_our_own_is_not_taken_for_an_error(text):
    assert without_errors(text) == text


@pytest.mark.parametrize(
    "paste",
    [
        'vllm serve m --dtype half\ncurl localhost/v1/completions -d \'{"prompt": "quokka"}\'',
        "llm = LLM('m', dtype='half', quokka=1)\nllm.generate('a quokka')",
        "QUOKKA=1 vllm serve m --dtype half --chat-template quokka --quokka-mode 3 # quokka",
        'model=m,dtype=half,arg.chat_template=a quokka,arg.table={"system": "a quokka"}',
    ],
)
def test_settings_are_given_only_as_they_were_understood(paste):
    config = wb.Config.parse(paste)
    quotations = Quotations([config.pairs()], ())
    pairs = quotations.pairs(config.pairs())
    assert (pairs["model"], pairs["dtype"]) == ("m", "float16")
    assert len(pairs) == len(config.pairs())
    command = shlex.join(["workbench", "capture", "--config", str(config)])
    assert "quokka" not in f"{pairs} {quotations.removed(command)}".lower()


def test_a_recipe_in_python_is_kept_if_it_names_only_modules():
    assert names_only_modules("import workbench as wb\nwb.keep_in_fp32(model, ['mlp'])", {"mlp"})
    for other in ("generate('quokka')", "generate([5, 7])", "f('mlp')  # quokka", "vllm serve m"):
        assert not names_only_modules(other, {"mlp"})


@pytest.mark.slow
def test_the_command_line_redacts_every_file(cli, tmp_path):
    ask = {"prompts": [PROMPT], "new_tokens": 1, "tokenizer": byte_tokenizer()}
    for name, model in (("a", base("llama")), ("b", variant("llama", "bfloat16"))):
        wb.capture(model, out=tmp_path / f"{name}.zip", **ask)
    files = {kind: tmp_path / kind for kind in ("html", "json", "markdown")}
    flags = [word for kind, path in files.items() for word in (f"--{kind}", path)]
    sides = ["--a", tmp_path / "a.zip", "--b", tmp_path / "b.zip"]
    _, out, _ = cli("compare", *sides, "--no-replay", "--redact", *flags)
    assert "quokka" in out
    for path in files.values():
        assert redaction.NOTICE in path.read_text() and "quokka" not in path.read_text()
