import json
import math
import re
import shlex
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import workbench as wb
from benchmarks.models import base, variant
from tests.browser import OVERFLOWS, overflowing
from tests.conftest import IDS, byte_tokenizer, save
from workbench.cli import main

pytestmark = pytest.mark.slow
HOSTILE = "```\n# big <img src=x> [a](b) | @someone `````\n</details>"
PRIVATE = 'Zanzibar\'s "quokka" memo'


def compared(a, b, prompt, **options):
    return wb.compare(a, b, prompts=[prompt], new_tokens=2, tokenizer=byte_tokenizer(), **options)


def exports(result, folder, **options):
    files = [
        result.to_html(folder / "r.html", **options),
        result.to_json(folder / "r.json", **options),
    ]
    return [*(file.read_text() for file in files), result.to_markdown(**options)]


def embedded(html):
    return json.loads(re.search(r'id="wb-data">(.*?)</script>', html, re.DOTALL).group(1))


def crashing(message):
    def crash(*_):
        raise ValueError(message)

    model = variant("llama")
    model.model.layers[1].mlp.register_forward_hook(crash)
    return model


def test_markdown_keeps_a_users_text_as_text():
    ticket = compared(base("llama"), crashing(HOSTILE), HOSTILE).to_markdown()
    tokens = MarkdownIt("commonmark").enable("table").parse(ticket)
    assert HOSTILE + "\n" in [token.content for token in tokens if token.type == "fence"]
    inline = [child for token in tokens for child in token.children or []]
    active = [t for t in tokens + inline if t.type not in ("fence", "code_inline", "inline")]
    assert not [t for t in active if "someone" in t.content or "<img" in t.content]


def test_the_layer_in_which_a_side_stopped_has_no_divergence(tmp_path):
    html = compared(base("llama"), crashing("no kernel"), "Hi").to_html(tmp_path / "r.html")
    assert embedded(html.read_text())["curves"]["worst"] == [0, 0, None, None, None]


def test_the_ticket_has_what_maintainers_ask_for():
    broken = crashing("no kernel")
    broken.config.quantization_config = {"quant_method": "gptq", "desc_act": True}
    ticket = compared(base("llama"), broken, "Hello").to_markdown()
    wanted = ["`torch`", "import workbench as wb", "Traceback (most", "ValueError: no kernel"]
    wanted += ['"hidden_size": 64', "Quantisation settings of B", '"desc_act": true']
    assert [text for text in wanted if text not in ticket] == []


def test_redaction_leaves_no_prompt_or_paste_in_commands_cures_or_texts(tmp_path):
    model = save(overflowing(), tmp_path / "model")
    paste = f"vllm serve {model} --dtype half --chat-template quokka --quokka 1\ncurl -d quokka"
    side = wb.Config.parse(paste).replace(engine="transformers")  # which starts sooner
    result = wb.compare(f"model={model},dtype=fp32", side, prompts=[PRIVATE], new_tokens=6)
    assert "curl -d quokka" in result.find_cure(budget=1).cures[0].recipe
    generated = json.dumps(result.trace_a.manifest.sequences[0].text)
    assert generated in result.to_json(tmp_path / "plain.json").read_text()
    html, data, ticket = exports(result, tmp_path, redact=True)
    for text in (html, data, ticket):
        assert "quokka" not in text and "Zanzibar" not in text and generated not in text
        assert OVERFLOWS in text and "dtype=bfloat16" in text and "reveals the prompt" in text
    assert "Text after" not in html and json.loads(data)["texts"] == []
    assert "quokka" in result.to_markdown()
    assert embedded(html) is None and "curl" not in html + data + ticket
    words = shlex.split(json.loads(data)["cure"]["trials"][0]["recipe"])
    cured = wb.Config.parse(words[words.index("--b") + 1])
    assert cured.dtype == "bfloat16" and cured.unapplied.keys() == {"chat_template", "unknown_1"}
    plain = embedded(result.to_html(tmp_path / "plain.html").read_text())
    assert "".join(plain["tokens"]["text"]).startswith(PRIVATE) and plain["lens"]
    assert main(shlex.split(json.loads(data)["command"])[1:]) == 2  # it does not run


def test_redaction_leaves_no_token_ids_or_error_messages(tmp_path):
    traces = [wb.capture(base("llama"), prompts=[[5, n, 7]], new_tokens=1) for n in (231, 232)]
    other_ids = wb.compare(*traces, replay=False)
    assert "231" in other_ids.verdict.summary
    failed = compared(base("llama"), crashing(f"cannot read {PRIVATE[9:]}"), PRIVATE)
    for result in (other_ids, failed):
        for text in exports(result, tmp_path, redact=True):
            assert not [leak for leak in ("quokka", "231, 7", "232, 7") if leak in text]
    assert "in crash" in text and "ValueError" in text


def test_redaction_reaches_the_reasons_why_a_site_is_unjudged(tmp_path, monkeypatch):
    def crash(*args):
        raise ValueError(PRIVATE)

    monkeypatch.setattr("workbench.replay.judge._measured", crash)
    result = compared(base("llama"), variant("llama", "bfloat16"), "Hi")
    assert "quokka" in json.dumps(embedded(exports(result, tmp_path)[0]))
    assert not any("quokka" in text for text in exports(result, tmp_path, redact=True))


def test_the_command_repeats_what_was_selected():
    selected = {"level": "fingerprint", "only_layers": [0, 2], "only_tokens": "1-5"}
    scope = {"wb": wb, "model_a": base("llama"), "model_b": variant("llama", "bfloat16")}
    result = wb.compare(scope["model_a"], scope["model_b"], prompts=IDS, new_tokens=1, **selected)
    assert eval(result.command, scope).trace_b.manifest.detail == result.trace_b.manifest.detail


def test_no_export_holds_a_secret_or_a_home_path(tmp_path, monkeypatch):
    monkeypatch.setenv("SERVICE_API_KEY", "swordfish<1234>")
    leak = f"swordfish<1234> {Path.home()}/notes /home/alice/x"
    for text in exports(compared(base("llama"), crashing(leak), leak), tmp_path):
        assert "~/notes" in text
        assert "swordfish" not in text and "alice" not in text


def test_a_secret_is_not_spelled_out_by_the_reports_tokens(tmp_path, monkeypatch):
    monkeypatch.setenv("SERVICE_API_KEY", "swordfish<1234>")
    result = compared(base("llama"), variant("llama"), "a swordfish<1234> in /home/alice/x")
    tokens = embedded(result.to_html(tmp_path / "r.html").read_text())["tokens"]
    assert "".join(tokens["text"]).startswith("a <removed> in ~/x")


def test_of_many_prompts_the_guilty_one_is_shown_and_repeated(tmp_path):
    texts = [f"prompt {n:03d}" for n in range(200)]
    texts[137] = "prompt #37"
    broken, guilty = variant("llama"), byte_tokenizer()("#")["input_ids"][0]
    broken.model.embed_tokens.weight.data[guilty] *= 2
    scope = {"wb": wb, "model_a": base("llama"), "model_b": broken, "tokenizer": byte_tokenizer()}
    ask = {"prompts": texts, "new_tokens": 1, "tokenizer": scope["tokenizer"]}
    result = wb.compare(base("llama"), broken, **ask)
    for text in (repr(result), *exports(result, tmp_path)[::2]):
        assert re.search(r"Prompt (\d+)", text).group(1) == "137"
    assert len(result.command) < 200 and "Perplexity" in repr(result)
    assert eval(result.command, scope).verdict.module == result.verdict.module


def test_the_command_keeps_the_tokenizer_and_no_replay(checkpoint, tmp_path):
    byte_tokenizer().save_pretrained(tmp_path)
    ask = {"model": checkpoint, "tokenizer": tmp_path, "replay": False, "prompts": ["Hi"]}
    words = shlex.split(wb.compare("dtype=fp32", "dtype=bf16", **ask).command)
    assert words[-3:] == ["--tokenizer", str(tmp_path), "--no-replay"]


def test_a_failed_load_claims_nothing_and_draws_nothing(checkpoint, tmp_path):
    result = wb.compare("dtype=fp32", "dtype=fp16,tp=3", model=checkpoint, prompts=IDS)
    html = result.to_html(tmp_path / "r.html").read_text()
    assert result.verdict.kind == "load" and "no setting differs" not in html
    assert "<img" not in html and embedded(html) is None and result.plot().axes == []


def test_a_fingerprints_figures_are_called_estimates():
    ask = {"prompts": IDS, "new_tokens": 1, "level": "fingerprint"}
    text = " ".join(repr(wb.compare(base("llama"), variant("llama", "bfloat16"), **ask)).split())
    assert "Mean KL is at least" in text and "Capture with --level full" in text


def test_a_module_with_only_nan_has_no_figures_and_its_origin_has_added_without_bound():
    result = wb.compare(overflowing(), overflowing("float16"), prompts=IDS[:1], new_tokens=1)
    table, (overflow, *_) = result.table.set_index("module"), result._case.evidence.overflows
    assert table.added_b[OVERFLOWS] == math.inf
    assert f"{overflow.true_max_abs:,.0f}" in result.verdict.summary
    last = table.loc["lm_head"]
    assert last.state_b == "unjudged" and last[["added_b", "max_abs_b"]].isna().all()


@pytest.mark.slow
def test_a_failed_load_names_the_tensor_and_the_setting(checkpoint):
    result = wb.compare(
        "dtype=auto", "arg.intermediate_size=96", model=checkpoint, prompts=[[5, 6]]
    )
    assert result.verdict.module == "model.layers.0.mlp.down_proj"
    assert "[64, 128] in the checkpoint, and [64, 96]" in result.verdict.summary
    ticket = result.to_markdown()
    assert "above report" not in ticket and "Side A runs, with no `arg.intermediate_size`" in ticket
    assert "`B: arg.intermediate_size=96`" in ticket and ticket.count("**differs**") == 2


def test_a_generation_setting_that_differs_is_among_the_settings():
    other = variant("llama")
    other.generation_config.repetition_penalty = 5.0
    ticket = wb.compare(base("llama"), other, prompts=[[5, 6]], new_tokens=1).to_markdown()
    assert "`repetition_penalty` (model, **differs**)" in ticket
