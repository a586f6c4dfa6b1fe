"""Rollouts under the field names of vLLM, SGLang, verl and TRL."""

import json
import math

import pytest

import workbench as wb
from workbench.config import rollouts
from workbench.config.rollouts import Rollout, read_rollouts

PROMPT, RESPONSE, LOGPROBS = [5, 6], [7, 8, 9], [-0.5, -1.5, -2.0]
OURS = {"prompt_token_ids": PROMPT, "response_token_ids": RESPONSE, "logprobs": LOGPROBS}
TABLES = [{"1": {"logprob": -0.1}, str(t): {"logprob": x}} for t, x in zip(RESPONSE, LOGPROBS)]
TRIPLES = [[x, token, None] for token, x in zip(RESPONSE, LOGPROBS)]
OPENAI = {"token_ids": RESPONSE, "logprobs": {"content": [{"logprob": x} for x in LOGPROBS]}}
FORMS = {
    "ours": OURS,
    "other case": {"Prompt Token IDs": PROMPT, "responseTokenIds": RESPONSE, "LOGPROBS": LOGPROBS},
    "vLLM": {"prompt_token_ids": PROMPT, "outputs": [{"token_ids": RESPONSE, "logprobs": TABLES}]},
    "vLLM's server": {"prompt_token_ids": PROMPT, "choices": [OPENAI]},
    "SGLang": {"input_ids": PROMPT, "meta_info": {"output_token_logprobs": TRIPLES}},
    "verl": {
        "prompts": [0, *PROMPT],
        "responses": [*RESPONSE, 0],
        "rollout_log_probs": [*LOGPROBS, 0.0],
        "attention_mask": [0, 1, 1, 1, 1, 1, 0],
        "response_mask": [1, 1, 1, 0],
    },
    "TRL": {"prompt_ids": PROMPT, "completion_ids": RESPONSE, "logprobs": [[x] for x in LOGPROBS]},
}


@pytest.fixture
def read(tmp_path):
    def run(*lines, encoding="utf-8"):
        text = "\r\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines)
        (tmp_path / "file").write_bytes(text.encode(encoding))
        return read_rollouts(tmp_path / "file")

    return run


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_each_form_gives_the_same_rollout(read, form, encoding):
    expected = Rollout(2, (*PROMPT,), (*RESPONSE,), (*LOGPROBS,), (), None)
    assert read("", FORMS[form], "", encoding=encoding) == [expected]


def test_a_tools_tokens_are_fed_and_not_judged(read):
    (one,) = read(OURS | {"response_mask": [1, 0, 1], "sampling_params": {"temperature": 0.7}})
    assert (one.response_ids, one.unscored, one.temperature) == ((*RESPONSE,), (1,), 0.7)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ('{"prompt_token_ids": [1', "is not one JSON object"),
        (OURS | {"logprobs": LOGPROBS[:2]}, "has 3 response tokens, and 2 in logprobs"),
        (OURS | {"logprobs": [0.5, 0.2, 0.1]}, "Give logarithms"),
        (OURS | {"logprobs": TABLES[::-1]}, "no logprob for its token 7"),
        (OURS | {"prompt_token_ids": "Hello"}, "a list of token ids in prompt_token_ids"),
        (OURS | {"prompt_token_ids": []}, "an empty prompt"),
        (OURS | {"response_mask": [1]}, "a 0 or a 1 in response_mask"),
        ({"prompt": "Hi", "response_ids": RESPONSE, "logprobs": LOGPROBS}, "no prompt_token_ids"),
    ],
)
def test_a_bad_line_gets_its_number_and_the_reason(read, line, reason):
    with pytest.raises(wb.UsageError, match=f"line 3, .*{reason}"):
        read(OURS, "", line)


def test_a_file_past_the_limit_is_refused_at_that_line(read, monkeypatch):
    monkeypatch.setattr(rollouts, "MOST_TOKENS", 12)
    with pytest.raises(wb.UsageError, match="limit of 12 tokens at line 3"):
        read(OURS, OURS, OURS, "not even read")


def test_null_is_a_nan_and_a_response_may_repeat_the_end_of_sglangs_prompt(read):
    (one,) = read({"input_ids": [5, 7], "meta_info": {"output_token_logprobs": [[None, 7, None]]}})
    assert one.prompt_ids == (5, 7) and math.isnan(one.logprobs[0]) and not one.unscored
