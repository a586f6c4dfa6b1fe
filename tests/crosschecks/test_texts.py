"""The reference's passes over the texts of a trace of logprobs."""

from types import SimpleNamespace

import pytest
import torch

from benchmarks.tiny import tiny_model
from workbench.crosschecks.texts import Text, logits_of

CPU = torch.device("cpu")
SIZES = [(5, 3), (9, 3), (5, 3), (2, 1), (14, 4), (100, 3)]  # tokens of the prompt, and generated


@pytest.mark.parametrize(
    ("family", "mixes_rows", "passes"),
    [("llama", False, 2), ("gpt2", False, 2), ("llama", True, 5), ("mixtral", False, 2)],
)
def test_short_texts_share_a_pass_where_padding_changes_nothing(family, mixes_rows, passes):
    model, calls = tiny_model(family).eval(), []
    sequences = [
        SimpleNamespace(prompt_ids=[3 + (7 * n + i) % 50 for i in range(p)], fed_ids=[9] * new)
        for n, (p, new) in enumerate(SIZES)
    ]
    texts = [Text((*s.prompt_ids, *s.fed_ids[:-1]), len(s.fed_ids)) for s in sequences]
    with model.register_forward_hook(lambda *_: calls.append(1)):
        parts = logits_of(model, CPU, texts, mixes_rows=mixes_rows)
        found = {part.text: part.values for part in parts}
    assert len(calls) == passes
    for index, s in enumerate(sequences):
        alone = model(torch.tensor([s.prompt_ids + s.fed_ids[:-1]])).logits[0, -len(s.fed_ids) :]
        torch.testing.assert_close(found[index], alone, atol=1e-4, rtol=1e-4)
