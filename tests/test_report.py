import json
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import workbench as wb
from benchmarks.models import base, variant
from tests.browser import OVERFLOWS, overflowing
from tests.conftest import IDS, byte_tokenizer, save
from workbench.checkpoint.tiny import tiny_model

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


def test_the_ticket_has_what_maintainers_ask_for():
    broken = crashing("no kernel")
    broken.config.quantization_config = {"quant_method": "gptq", "desc_act": True}
    ticket = compared(base("llama"), broken, "Hello").to_markdown()
    wanted = ["`torch`", "import workbench as wb", "Traceback (most", "ValueError: no kernel"]
    wanted += ['"hidden_size": 64', "Quantisation settings of B", '"desc_act": true']
    assert [text for text in wanted if text not in ticket] == []


@pytest.mark.slow
def test_redaction_leaves_no_prompt_in_commands_cures_or_texts(tmp_path):
    model = save(overflowing(), tmp_path / "model")
    result = wb.compare("dtype=fp32", "dtype=fp16", model=model, prompts=[PRIVATE], new_tokens=6)
    assert "quokka" in result.find_cure(budget=1).cures[0].recipe
    generated = json.dumps(result.trace_a.manifest.sequences[0].text)
    assert generated in result.to_json(tmp_path / "plain.json").read_text()
    html, data, ticket = exports(result, tmp_path, redact=True)
    for text in (html, data, ticket):
        assert "quokka" not in text and "Zanzibar" not in text and generated not in text
        assert OVERFLOWS in text and "dtype=bfloat16" in text and "reveals the prompt" in text
    assert "Text after" not in html and json.loads(data)["texts"] == []
    assert "quokka" in result.to_markdown()


def test_redaction_leaves_no_token_ids_or_error_messages(tmp_path):
    traces = [wb.capture(base("llama"), prompts=[[5, n, 7]], new_tokens=1) for n in (231, 232)]
    other_ids = wb.compare(*traces, replay=False)
    assert "231" in other_ids.verdict.summary
    failed = compared(base("llama"), crashing(f"cannot read {PRIVATE[9:]}"), PRIVATE)
    for result in (other_ids, failed):
        for text in exports(result, tmp_path, redact=True):
            assert not [leak for leak in ("quokka", "231, 7", "232, 7") if leak in text]
    assert "in crash" in text and "ValueError" in text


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


@pytest.mark.slow
def test_eighty_layers_on_a_long_prompt_fit_on_a_ticket(tmp_path):
    small = {"num_hidden_layers": 80, "hidden_size": 16, "intermediate_size": 16, "head_dim": 4}
    a, b = (tiny_model("llama", max_position_embeddings=1040, **small) for _ in "ab")
    b.model.layers[57].mlp.register_forward_hook(lambda module, args, y: y * 1e39)
    result = wb.compare(a, b, prompts=[IDS[0] * 86], new_tokens=1, replay=False)
    assert result.verdict.layer == 57
    assert result.to_html(tmp_path / "r.html").stat().st_size < 25e6
    assert len(result.to_markdown()) < 65536
