import json

import pytest

import workbench as wb
from workbench.config.prompts import MOST_PROMPTS, check_prompts

TEXTS = ["Caf\u00e9, then tea", "[1] \u65e5\u672c\u8a9e"]
MIXED = [TEXTS[0], [3, 4], [{"role": "user", "content": "hi"}]]
FILES = {
    "p.txt": ("\n".join(TEXTS), TEXTS),
    "p.json": (json.dumps(MIXED, indent=1, ensure_ascii=False), MIXED),
    "p.jsonl": ("\n".join(json.dumps(p, ensure_ascii=False) for p in MIXED), MIXED),
}


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return wb.read_prompts(tmp_path / name)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n \n\n"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, encoding, newline):
    text, prompts = FILES[name]
    assert read(tmp_path, name, f"\n{text}\n".replace("\n", newline).encode(encoding)) == prompts


@pytest.mark.parametrize(
    ("name", "content", "prompts"),
    [
        ("p.jsonl", '{"prompt": "a", "id": 1}\n{"input_ids": [1, 2]}', ["a", [1, 2]]),
        ("p.json", '{"prompts": ["a", "b"]}', ["a", "b"]),
        ("p.json", "[1, 2]", [[1, 2]]),
        ("p.json", '"a"\n"b"', ["a", "b"]),
        ("p.jsonl", '[\n "a",\n "b"\n]', ["a", "b"]),
        ("p", "[citation needed]", ["[citation needed]"]),
    ],
)
def test_common_shapes(tmp_path, name, content, prompts):
    assert read(tmp_path, name, content) == prompts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", " \n\n", "holds no prompts"),
        ("p.json", "[]", "holds no prompts"),
        ("p.txt", "caf\u00e9".encode("latin-1"), "Save it as UTF-8"),
        ("p.json", '["a",\n b]', "line 2"),
        ("p.jsonl", '"a"\n\n{"prompt": ', "line 3"),
        ("p.json", '["a", ""]', "prompt 1 is empty"),
        ("p.json", '[{"role": "User ", "content": "a"}]', "the role 'User '"),
        ("p.json", '[{"role": null, "content": "a"}]', "the role None"),
        ("p.jsonl", '{"question": "a"}', "prompt 0 is not text"),
        ("p.jsonl", '{"input_ids": ["1", "2"]}', "text in input_ids"),
        ("p.txt", "a stray NUL\0", "Save it as UTF-8"),
        ("p.CSV", "id,prompt\n1,a", "tables are not read"),
        ("p.jsonl", '{"prompt": "a", "images": ["x.png"]}', "not text .images"),
        pytest.param("p.txt", "a\n" * (MOST_PROMPTS + 1), "limit of 4,096", id="many"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, name, content, message):
    with pytest.raises(wb.UsageError, match=message):
        read(tmp_path, name, content)


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(wb.UsageError, match="Check the path"):
        wb.read_prompts(tmp_path / "absent.txt")


@pytest.mark.parametrize("prompts", ["text", [], [""], [[]], [[-1]], [[1.5]], [[True]], [3]])
def test_bad_prompts_are_refused(prompts):
    with pytest.raises(wb.UsageError):
        check_prompts(prompts)


def test_a_huge_file_is_refused_without_being_read(tmp_path):
    with (tmp_path / "p.txt").open("wb") as file:
        file.truncate(2**40)  # sparse
    with pytest.raises(wb.UsageError, match="limit of 8 MiB"):
        wb.read_prompts(tmp_path / "p.txt")


@pytest.mark.parametrize(
    "part",
    [{"type": "video", "path": "x.mp4"}, {"image": "x.png", "video": "x.mp4"}, {"audio": "x"}],
)
def test_a_part_that_would_not_reach_the_model_is_refused(part):
    text = {"type": "text", "text": "What is it?"}
    assert check_prompts([[{"role": "user", "content": [text]}]])
    with pytest.raises(wb.UsageError, match="not text"):
        check_prompts([[{"role": "user", "content": [part, text]}]])


ROLLOUTS = [
    ({"prompt": "a", "outputs": [{"text": "b", "token_ids": [3]}]}, "outputs"),
    ({"prompt_token_ids": [1, 2], "prompt_logprobs": [None, {"2": -0.1}]}, "prompt_logprobs"),
    ({"text": "b", "meta_info": {"output_token_logprobs": [[-0.1, 3, None]]}}, "meta_info"),
    ({"input_ids": [1, 2], "rollout_log_probs": [-0.1]}, "rollout_log_probs"),
    ({"prompt_ids": [1], "response_ids": [2]}, "response_ids"),
    ({"input": "a", "output": "b", "score": 1.0}, "output"),
    ({"prompt": "a", "completion": "b"}, "completion"),
    ({"prompt": "a", "sampling_per_token_logps": [-0.1]}, "sampling_per_token_logps"),
    ({"prompts": ["a"], "responses": ["b"]}, "responses"),
    ({"custom_id": "1", "response": {"body": {"choices": []}}}, "response"),
    ({"messages": MIXED[2], "choices": [{"message": {"content": "b"}}]}, "choices"),
    ({"prompt": "a", "extra": {"logProbs": [-0.1]}}, "extra.logProbs"),
    ([{"role": "assistant", "content": "b", "logprobs": [-0.1]}], "logprobs"),
]


@pytest.mark.parametrize(("record", "field"), ROLLOUTS)
def test_a_record_with_an_answer_is_refused(tmp_path, record, field):
    line, refusal = json.dumps(record), rf"answer \({field}\)"
    files = {
        "p.jsonl": f'"a"\n{line}',
        "p.json": json.dumps(record, indent=1),
        "p.txt": line,
        "cut.log": f"{line}\n{line[:-3]}",
    }
    for name, content in files.items():
        with pytest.raises(wb.UsageError, match=refusal):
            read(tmp_path, name, content)
    with pytest.raises(wb.UsageError, match=refusal):
        check_prompts(["a", record])


def test_a_request_or_a_label_is_no_answer(tmp_path):
    record = {"prompt": "a", "logprobs": 5, "return_logprob": True, "output_tokens": 64}
    record |= {"response": None, "completion": "", "answer": "B", "choices": ["A", "B"]}
    assert read(tmp_path, "p.jsonl", json.dumps(record)) == ["a"]
