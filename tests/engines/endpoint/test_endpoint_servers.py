"""`endpoint=` against real servers. Each starts once, with another template than the checkpoint."""

import pytest

import workbench as wb
from benchmarks.gguf_file import write_gguf
from benchmarks.servers import llama_server, vllm_server
from benchmarks.tiny import byte_tokenizer, tiny_model
from tests.mock_server import TEMPLATE
from workbench.engines.endpoint import client

pytestmark = pytest.mark.slow

OTHER = TEMPLATE.replace("<assistant>", "<bot>")
CHAT = [{"role": "user", "content": "Hello"}]
LONG = "More than one block of the KV cache. " * 4


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "PER_SECOND", 1000.0)
    tiny_model("llama", hidden_size=128, head_dim=32).bfloat16().save_pretrained(tmp_path / "m")
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(tmp_path / "m")
    (tmp_path / "other.jinja").write_text(OTHER)
    return tmp_path / "m"


def agrees_and_has_the_wrong_template(url, folder):
    as_served = byte_tokenizer()
    as_served.chat_template = OTHER
    options = {"model": folder, "new_tokens": 4}
    healthy = wb.audit(f"endpoint={url}", prompts=[LONG, CHAT], tokenizer=as_served, **options)
    assert healthy.verdict.status == "agree", healthy
    assert [gap.subject for gap in healthy.gaps] == ["the modules of this run"]
    met = [s.conditions for s in healthy.trace_b.manifest.sequences]
    assert met[:3] == [(), (), ("prefix_cache",)] and met[4] == ("batching",)
    wrong = wb.audit(f"endpoint={url}", prompts=[CHAT], **options).verdict
    assert (wrong.status, wrong.kind, wrong.position) == ("diverge", "inputs", len("<user>Hello<"))


def test_vllm(folder):
    switch = folder.parent / "fault"
    switch.write_text("")
    flags = ["--chat-template", str(folder.parent / "other.jinja"), "--max-logprobs", "6"]
    with vllm_server(str(folder), switch, *flags, "--enable-prompt-tokens-details") as url:
        agrees_and_has_the_wrong_template(url, folder)
        switch.write_text("wrong on a cache hit")
        verdict = wb.audit(f"endpoint={url}", model=folder, prompts=[LONG], new_tokens=2).verdict
        assert (verdict.trigger, verdict.prompt) == (("prefix_cache",), 1), verdict


def test_llama_server(folder):
    file = write_gguf(folder, folder.parent / "m.gguf")
    with llama_server(file, "--chat-template-file", str(folder.parent / "other.jinja")) as url:
        agrees_and_has_the_wrong_template(url, folder)


@pytest.mark.parametrize(("kind", "unpaired"), [("F16", [1]), ("Q4_0", []), ("Q4_0", [1])])
def test_a_gguf_is_judged_in_its_own_precision(folder, kind, unpaired):
    model = tiny_model("llama", hidden_size=128, head_dim=32).bfloat16()
    # It then writes only ASCII, which llama.cpp decodes in one request, and never its default EOS.
    model.lm_head.weight.data[[11, *range(94, 256)]] = 0
    model.save_pretrained(folder)
    file = write_gguf(folder, folder.parent / f"m-{kind}.gguf", kind, unpaired)
    with llama_server(file) as url:
        result = wb.audit(f"endpoint={url}", model=folder, prompts=[LONG], new_tokens=8)
    assert result.verdict.status == ("diverge" if unpaired else "agree"), result
