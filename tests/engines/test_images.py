"""Images in prompts, on tiny random models. Every fault here is planted."""

import base64
import copy
import io
import json

import pytest
import torch
from PIL import Image
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import workbench as wb
from benchmarks.image_models import chat, picture, processor, write
from workbench.config import images as inline
from workbench.config.prompts import check_prompts
from workbench.engines import images
from workbench.engines.task import Task
from workbench.engines.tokens import prepare
from workbench.recorder.record import record
from workbench.runner.pair import following
from workbench.trace.images import recorded_images

TOWER = "model.vision_tower.encoder.layers.1.mlp.fc1"
PROJECTOR = "model.multi_modal_projector"
ASKED = {"prompts": ["Hello there", chat(picture(1), picture(2, (30, 60)))], "new_tokens": 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write("gemma3", tmp_path_factory.mktemp("gemma3"))


def load(folder, dtype=torch.float32):
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)


def message(*parts):
    return [{"role": "user", "content": list(parts)}]


def encoded(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def with_a_wrong_patch(model, name):
    def spoil(module, args, output):
        output = output.clone()
        output[0, 2] *= 1.1
        return output

    model.get_submodule(name).register_forward_hook(spoil)
    return model


def test_every_spelling_gives_one_inline_part(tmp_path):
    data, path = encoded(picture()), tmp_path / "cat.png"
    path.write_bytes(data)
    wanted = [message({"type": "image_url", "image_url": {"url": url(data)}})]
    for part in (
        {"type": "image_url", "image_url": {"url": url(data), "detail": "low"}},
        {"type": "input_image", "image_url": url(data)},
        {"type": "image", "image": path},
        {"type": "image", "path": str(path)},
        {"type": "image", "url": path.as_uri()},
    ):
        assert check_prompts([message(part)]) == wanted
    assert check_prompts(wanted, from_trace=True) == wanted
    (tmp_path / "p.jsonl").write_text(json.dumps(message({"type": "image", "path": "cat.png"})))
    assert wb.read_prompts(tmp_path / "p.jsonl") == wanted
    for source in (picture(), url(encoded(picture(), "BMP"))):
        (image,) = images.of(check_prompts([chat(source)])[0])
        assert image.tobytes() == picture().tobytes()


@pytest.mark.parametrize(
    ("part", "says"),
    [
        ({"type": "image", "url": "https://example.invalid/cat.png"}, "Download it first"),
        ({"type": "image", "path": "no-such.png"}, "Check the path"),
        ({"type": "image", "path": "."}, "no such file"),
        ({"type": "image"}, "no path"),
        ({"type": "image", "url": "data:image/png;base64,@@"}, "base64"),
        ({"type": "image", "url": url(b"some text")}, "no known image format"),
        ({"type": "image", "url": url(encoded(picture())[:200])}, "damaged"),
        ({"type": "image", "url": url(encoded(Image.new("1", (9000, 9000))))}, "pixels"),
        (
            {
                "type": "image",
                "url": url(encoded(picture(), "GIF", save_all=True, append_images=[picture(1)])),
            },
            "video",
        ),
        ({"type": "video", "path": "a.mp4"}, "video"),
        ({"type": "input_audio", "input_audio": {"data": ""}}, "audio"),
    ],
)
def test_a_bad_part_is_refused(part, says):
    with pytest.raises(wb.UsageError, match=says):
        check_prompts([message(part)])


def test_the_limits_are_of_all_prompts_together(monkeypatch):
    data = encoded(picture())
    monkeypatch.setattr(inline, "MOST_IMAGE_BYTES", 2 * len(data))
    check_prompts([chat(url(data))] * 2)
    with pytest.raises(wb.UsageError, match="past the limit"):
        check_prompts([chat(url(data))] * 3)


@pytest.mark.parametrize("family", ["gemma3", "llava"])
def test_the_inputs_are_those_of_transformers_own_chat_path(family):
    own, given = processor(family), chat(picture(1), picture(2))
    options = {"add_generation_prompt": True, "tokenize": True, "return_tensors": "pt"}
    wanted = dict(own.apply_chat_template(copy.deepcopy(given), return_dict=True, **options))
    (prompt,) = check_prompts([given])
    (sequence,) = prepare(Task([prompt], 1), own.tokenizer, {}, own)
    assert list(sequence.own_ids) == wanted.pop("input_ids")[0].tolist()
    assert sequence.text_lost is None
    del wanted["attention_mask"]
    torch.testing.assert_close(images.inputs(prompt, own), wanted, rtol=0, atol=0)
    assert images.unexpanded_ids(prompt, own).count(own.image_token_id) == 2


def test_an_image_that_would_be_dropped_is_refused(folder, checkpoint):
    own = processor("llava")
    own.chat_template = own.chat_template.replace("<image>", "")
    for prompt in (chat(), message({"type": "image", "image": picture()})):
        with pytest.raises(wb.UsageError, match="chat template leaves out"):
            prepare(Task(check_prompts([prompt]), 1), own.tokenizer, {}, own)
    text_only = AutoModelForCausalLM.from_pretrained(checkpoint)
    with pytest.raises(wb.UsageError, match="no processor for images"):
        wb.capture(text_only, prompts=[chat()])
    text_only.resize_token_embeddings(320, mean_resizing=False)
    with pytest.raises(wb.UsageError, match="takes none"):
        wb.capture(text_only, prompts=[chat()], tokenizer=processor("llava"))


def test_capture_computes_what_generate_does_and_keeps_the_pixels(folder, tmp_path):
    model, own = load(folder), processor("gemma3")
    trace = wb.capture(model, prompts=["One", "Two", chat()], new_tokens=3)
    prompt = trace.manifest.sequences[2].prompt
    given = images.inputs(prompt, own)
    ids = torch.tensor([images.expanded_ids(prompt, own)])
    options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    wanted = model.generate(ids, **given, max_new_tokens=3, **options).logits
    assert [step.streams["decoder"].shape[0] for step in trace.manifest.steps] == [2] * 3 + [1] * 3
    for step, logits in enumerate(wanted, 3):
        torch.testing.assert_close(trace.output("", step)[:, -1], logits)
    torch.testing.assert_close(recorded_images(trace)(2), given)
    assert "batching" in trace.manifest.detail.overrides
    (saved,) = trace.save_images(tmp_path)
    assert Image.open(saved).tobytes() == picture().tobytes()

    prompt[0]["content"][0] = {"type": "image", "path": str(saved)}  # as a stranger's trace might
    with pytest.raises(wb.UsageError, match="nothing is read"):
        following(trace, Task([], 0))


@pytest.mark.slow
def test_a_healthy_model_agrees_and_no_view_holds_the_image(folder, tmp_path):
    result = wb.compare(load(folder), load(folder, torch.bfloat16), **ASKED)
    assert result.verdict.status == "agree"
    assert set(result.table["state_b"]) == {"clean"}
    assert result.table["error"].notna().all()
    sites = list(result.trace_b.sites)
    assert sites.index(PROJECTOR) < sites.index("model.language_model.layers.0")
    part = inline.image_parts(result.trace_b.manifest.sequences[1].prompt)[0]
    name, data = inline.file_name(part), part["image_url"]["url"][100:160]
    widget = wb.Workbench(str(folder), prompts=ASKED["prompts"])._bench.question
    assert check_prompts(widget.read()[1]) == check_prompts(ASKED["prompts"])
    assert name.startswith("image-48x40-")
    page, hidden = (result.to_html(tmp_path / f"{r}.html", r).read_text() for r in (False, True))
    for text in (str(result), page, result.to_markdown(), result.command, widget.state[1]):
        assert name in text
        assert data not in text
    assert name not in hidden + result.to_markdown(redact=True)
    assert data not in hidden + result.to_json(tmp_path / "result.json").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("module", [TOWER, PROJECTOR])
def test_one_wrong_patch_is_named(folder, module):
    broken = with_a_wrong_patch(load(folder, torch.bfloat16), module)
    result = wb.audit(broken, **ASKED)
    verdict, site = result.verdict, result.site()
    assert (verdict.status, verdict.side, verdict.module) == ("diverge", "b", module)
    assert verdict.prompt == 1
    assert site.by_token()["error"].idxmax() == 2
    assert (site.b - site.reference).norm(dim=1).argmax() == 2


@pytest.mark.slow
def test_an_overflow_in_the_tower_is_named(folder):
    broken = load(folder, torch.float16)
    broken.get_submodule(TOWER).register_forward_hook(lambda module, args, output: output * 6e4)
    verdict = wb.compare(load(folder), broken, **ASKED).verdict
    assert (verdict.status, verdict.kind, verdict.module) == ("collapse", "overflow", TOWER)


@pytest.mark.slow
def test_other_pixels_are_a_finding_and_another_rounding_of_them_is_none(folder):
    model, own = load(folder), processor("gemma3")
    asked = {"prompts": [chat()], "new_tokens": 2}
    good = wb.capture(model, **asked)
    own.image_processor.image_mean = [0.501] * 3
    assert wb.compare(good, wb.capture(model, tokenizer=own, **asked)).verdict.status == "agree"
    own.image_processor.image_std = [0.27] * 3
    verdict = wb.compare(good, wb.capture(model, tokenizer=own, **asked)).verdict
    assert (verdict.kind, verdict.prompt) == ("inputs", 0)
    assert "pixel_values" in verdict.summary


@pytest.mark.slow
def test_a_recorded_call_replays_only_with_its_pixels(folder, tmp_path):
    model, own = load(folder, torch.bfloat16), processor("gemma3")
    (prompt,) = check_prompts([chat()])
    given, ids = images.inputs(prompt, own), torch.tensor([images.expanded_ids(prompt, own)])
    with record(model, tmp_path / "call.zip"), torch.no_grad():
        model(**given, input_ids=ids)
    with record(model, tmp_path / "generate.zip"):
        model.generate(ids, **given, max_new_tokens=2, do_sample=False)
    for name in ("call.zip", "generate.zip"):
        result = wb.compare(tmp_path / name, tmp_path / name)
        assert not result.findings
        assert name != "call.zip" or set(result.table["state_b"]) == {"clean"}
        with pytest.raises(wb.UsageError, match="its prompts do not hold"):
            wb.audit(tmp_path / name)


@pytest.mark.slow
def test_a_worker_takes_an_image_from_the_command_line(folder, cli, tmp_path):
    picture().save(tmp_path / "cat.jpg")
    (tmp_path / "p.json").write_text(json.dumps(chat("cat.jpg")))
    words = ("--config", "dtype=bf16", "--prompts", tmp_path / "p.json", "--new-tokens", 2)
    status, out, _ = cli("audit", folder, *words)
    assert status == 0, out
    assert "image-48x40-" in out
