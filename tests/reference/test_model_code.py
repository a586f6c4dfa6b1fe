"""Which class the reference is built from: a checkpoint's own code, or one of transformers'."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import workbench as wb
from benchmarks.models import variant
from tests.conftest import IDS, save
from workbench.checkpoint.skeleton import empty_model, load_config

CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path({mark!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own_llama"

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.layers[0].self_attn.scaling *= 3
"""


@pytest.mark.slow
def test_a_checkpoints_code_runs_only_where_the_user_typed_their_trust(tmp_path):
    folder, mark, out = tmp_path / "own", tmp_path / "ran", tmp_path / "b.zip"
    save(variant("llama"), folder)
    (folder / "own.py").write_text(CODE.format(mark=str(mark)))
    stored = json.loads((folder / "config.json").read_text()) | {"model_type": "own_llama"}
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    (folder / "config.json").write_text(json.dumps(stored | {"auto_map": classes}))
    typed = "dtype=bf16,arg.trust_remote_code=true"
    wb.capture(typed, out=out, model=folder, prompts=IDS, new_tokens=2)
    mark.unlink()

    gaps = wb.compare(out, out, model=folder).gaps
    assert "no model of the type 'own_llama'" in gaps[0].why
    assert "arg.trust_remote_code=true" in gaps[0].next_step
    audit = wb.audit(out).verdict
    assert audit.status == "inconclusive" and "arg.trust_remote_code=true" in audit.summary
    assert not wb.Config.parse(f"vllm serve {folder} --trust-remote-code").trusts_code
    assert not mark.exists()

    result = wb.audit(typed, model=folder, prompts=IDS, new_tokens=2)
    assert result.verdict.status == "agree"
    assert set(result.table["state_b"]) == {"clean"}
    assert result.trace_a.modules[""].type == "OwnForCausalLM"
    assert set(wb.compare(out, out).table["state_b"]) == {"unjudged"}  # the trust does not last

    (folder / "config.json").write_text(json.dumps(stored))
    assert wb.compare(out, out).gaps[0].next_step == "Try a newer transformers."


@pytest.mark.slow
def test_a_trace_of_the_language_model_alone_still_replays(tmp_path):
    small = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    text = {"vocab_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    text |= {"intermediate_size_mlp": 32, "num_local_experts": 2, "pad_token_id": 0}
    vision = {"num_attention_heads": 2, "image_size": 28, "vision_output_dim": 32}
    vision |= {"projector_input_dim": 32, "projector_output_dim": 32}
    config = AutoConfig.for_model("llama4", text_config=small | text, vision_config=small | vision)
    torch.manual_seed(0)
    save(AutoModelForImageTextToText.from_config(config), tmp_path)
    assert type(empty_model(load_config(tmp_path))).__name__ == "Llama4ForConditionalGeneration"
    alone = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    result = wb.audit(wb.capture(alone, prompts=IDS, new_tokens=2))
    assert result.trace_b.modules[""].type == "Llama4ForCausalLM"
    assert result.verdict.status == "agree"
    assert set(result.table["state_b"]) == {"clean"}
    side = wb.Config(str(tmp_path), dtype="bf16", args={"architectures": ["Llama4ForCausalLM"]})
    beside = wb.compare(wb.capture(side, prompts=IDS, new_tokens=2), "dtype=fp32")
    assert beside.trace_b.modules[""].type == "Llama4ForCausalLM"
    assert beside.verdict.status == "agree"
