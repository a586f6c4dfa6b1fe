"""`endpoint=` against a mock server."""

import json
import math
import shlex
import socket
import zipfile

import pytest
from transformers import AutoModelForCausalLM

import workbench as wb
from benchmarks.tiny import byte_tokenizer, tiny_model
from tests.browser import chromium
from tests.mock_server import TEMPLATE, Mock
from workbench.config.conditions import PROMPTS
from workbench.crosschecks.logprob_errors import needed
from workbench.engines.endpoint import client
from workbench.engines.endpoint.vocabulary import AmbiguousError, Vocabulary
from workbench.runner import cache
from workbench.widgets.explorer import Explored

TEXTS = ["A private question", "Hi"]
CHAT = [{"role": "user", "content": "Hello"}]
KEY = "k3y-of-the-test"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("served"), byte_tokenizer()
    tokenizer.chat_template = TEMPLATE
    tiny_model("llama", num_hidden_layers=2).bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder), AutoModelForCausalLM.from_pretrained(folder), tokenizer


@pytest.fixture
def serve(saved, monkeypatch):
    monkeypatch.setattr(client, "PER_SECOND", 1000.0)
    for name in client.KEY_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    mocks = []

    def start(dialect="vllm", model=saved[1], **settings):
        mocks.append(Mock(model, saved[2], dialect, **settings))
        return mocks[-1]

    yield start
    for mock in mocks:
        mock.close()


@pytest.fixture
def asked(saved):
    return {"model": saved[0], "prompts": TEXTS, "new_tokens": 4}


def failure(mock, asked):
    outcome = wb.capture(mock.side, **asked).manifest.outcome
    assert outcome.status == "failed"
    return outcome.error


@pytest.mark.parametrize(
    "typed",
    ["h:80", "http://h:80/", "http://h:80/v1/", " http://u:pw@h:80/v1/chat/completions", "H:80/v1"],
)
def test_an_address_is_read_however_it_is_typed(typed):
    config = wb.Config.parse(f"endpoint={typed},dtype=bf16")
    assert str(config).lower() == "endpoint=http://h:80/v1,dtype=bfloat16"
    assert wb.Config.parse(str(config)) == config and "pw" not in repr(config)


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("endpoint=h,tp=2", "tp= cannot be set"),
        ("endpoint=h,engine=vllm", "engine= cannot be set"),
        ("endpoint=h,env.A=1", "env.A= cannot be set"),
        ("engine=endpoint", "Name the server"),
        ("endpoint=ftp://u:hidden@h", "not an http"),
        ("endpoint=http://u:hidden/x@h", "not an http"),
        ("endpoint=http://h/v1?key=hidden", "no \\?query"),
        ("http://u:hidden@h/v1", "put endpoint="),
    ],
)
def test_a_wrong_side_is_refused(text, says):
    with pytest.raises(wb.UsageError, match=says) as error:
        wb.Config.parse(text)
    assert "hidden" not in str(error.value)


@pytest.mark.parametrize(
    ("dialect", "settings"),
    [
        ("vllm", {"penalty": 3.0, "most": 7}),
        ("llamacpp", {}),
        ("sglang", {}),
        ("plain", {"most": 5}),
    ],
)
def test_a_healthy_server_agrees(serve, asked, dialect, settings):
    result = wb.audit(serve(dialect, **settings).side, **{**asked, "prompts": [TEXTS[0], CHAT]})
    assert result.verdict.status == "agree", result
    met = [s.conditions for s in result.trace_b.manifest.sequences]
    alone, again, batched = [()] * 2, [("prefix_cache",)] * 2, [("batching",)] * 2
    both = [("batching", "prefix_cache")] * 2
    if dialect == "plain":  # its cache cannot be kept out, so only new prompts are alone
        assert met == [*again, *again, *both, *both, *alone, *again, *batched, *again]
    else:
        assert met == [*alone, *again, *batched, *both]
    assert not any(gap.matters for gap in result.gaps)
    assert "does not tell its dtype" in result.verdict.labels[0]
    assert ("reports no cache hits" in result.verdict.labels[-1]) == (dialect in ("vllm", "plain"))
    # Answers are listed once for each text, and a random start gives another.
    assert repr(result).count("\nPrompt ") == 2 or dialect == "plain"
    assert "Not run" not in repr(result)


@pytest.mark.parametrize("wrong", ["always", "prefix_cache", "batching"])
@pytest.mark.slow
def test_a_fault_gets_its_trigger_and_its_first_bad_token(serve, asked, wrong):
    result = wb.audit(serve(wrong=wrong).side, **asked)
    verdict, trigger = result.verdict, () if wrong == "always" else (wrong,)
    assert (verdict.status, verdict.side, verdict.trigger) == ("diverge", "b", trigger)
    sequence = result.trace_b.manifest.sequences[verdict.prompt]
    assert (sequence.conditions, verdict.position) == (trigger, len(sequence.prompt_ids) + 1)
    command = shlex.split(result.gaps[0].next_step.partition("run: ")[2])
    config = wb.Config.parse(command[-1])
    assert (command[1], config.engine, config.conditions) == ("capture", "vllm", trigger)


@pytest.mark.parametrize("dialect", ["vllm", "llamacpp", "plain"])
def test_a_wrong_chat_template_is_named(serve, asked, dialect):
    mock = serve(dialect, template="!" + TEMPLATE)
    verdict = wb.audit(mock.side, **{**asked, "prompts": [CHAT]}).verdict
    assert (verdict.status, verdict.kind, verdict.side) == ("diverge", "inputs", "b")
    assert "chat templates" in verdict.summary


def test_a_template_that_cannot_be_checked_is_a_gap(serve, asked):
    result = wb.audit(serve("plain", has_chat=False).side, **{**asked, "prompts": [CHAT]})
    assert result.verdict.status == "inconclusive"
    assert result.gaps[0].subject == "the chat template of this run"


@pytest.mark.parametrize("replay", [True, False])
def test_other_weights_never_agree(serve, asked, replay):
    other = tiny_model("llama", num_hidden_layers=2)
    other.model.layers[1].mlp.down_proj.weight.data *= 1.3
    result = wb.audit(f"{serve(model=other).side},dtype=bf16", **asked, replay=replay)
    assert result.verdict.status in (("diverge", "collapse") if replay else ("inconclusive",))


def test_a_stated_dtype_sets_the_tolerance(serve, asked):
    assert wb.audit(f"{serve().side},dtype=fp32", **asked).verdict.status == "diverge"


def test_a_server_leads_on_either_side_of_a_comparison(serve, asked, saved):
    live, mock = AutoModelForCausalLM.from_pretrained(saved[0], dtype="float32"), serve()
    asked |= {"prompts": ["Hi"], "new_tokens": 3}
    for sides in [(live, mock.side), (mock.side, serve("plain").side)]:
        result = wb.compare(*sides, **asked)
        assert result.verdict.status == "agree" and "Note" not in repr(result), result
    stored = wb.capture(live, **asked)
    assert wb.compare(stored, mock.side, model=saved[0]).verdict.status == "agree"
    wrong = wb.compare(serve(wrong="prefix_cache").side, live, **asked).verdict
    assert (wrong.side, wrong.trigger) == ("a", ("prefix_cache",))
    template = wb.compare(serve(template="!").side, live, **{**asked, "prompts": [CHAT]}).verdict
    assert (template.side, template.kind) == ("a", "inputs")


def test_it_goes_on_past_an_early_end(serve, asked):
    whole = wb.capture(serve().side, **asked).manifest.sequences
    mock = serve(eos=whole[0].fed_ids[0])
    parts = wb.capture(mock.side, **asked).manifest.sequences
    assert [s.fed_ids for s in parts] == [s.fed_ids for s in whole]
    assert any(body.get("max_tokens") == 3 for _, _, body, _ in mock.requests)


def test_a_fault_may_need_a_batch_and_a_cache_hit(serve, asked):
    assert wb.audit(serve(wrong="both").side, **asked).verdict.trigger == (
        "batching",
        "prefix_cache",
    )


def test_where_either_condition_is_enough_neither_is_needed(serve, asked):
    verdict = wb.audit(serve(wrong="either").side, **asked).verdict
    assert (verdict.status, verdict.trigger) == ("diverge", ())


def test_a_condition_is_needed_only_if_the_same_prompt_was_right_without_it():
    met = [(), ("batching",), ("batching", "prefix_cache")]
    assert needed(met, "xxx", [1, 2]) == ("batching",)
    assert needed(met, "yxx", [1, 2]) == ()
    assert needed(met, "yxx", [2]) == ("prefix_cache",)
    assert needed(met, "xxx", [0, 2]) == ()


@pytest.mark.parametrize("dialect", ["vllm", "sglang", "plain"])
@pytest.mark.slow
def test_a_server_that_ignores_the_salt_keeps_its_trigger(serve, asked, dialect):
    mock = serve(dialect, wrong="prefix_cache", salted=False)
    for _ in range(2):
        assert wb.audit(mock.side, **{**asked, "prompts": ["Hi"]}).verdict.trigger == (
            "prefix_cache",
        )


@pytest.mark.slow
def test_a_server_that_ignores_the_salt_can_be_compared(serve, asked):
    first, second = (wb.capture(serve("plain").side, **asked) for _ in range(2))
    for sides in [
        (first, second),
        (serve("plain").side, serve().side),
        (serve("plain").side, first),
    ]:
        result = wb.compare(*sides, **asked)
        assert result.verdict.status == "agree", result


@pytest.mark.parametrize("wrong", ["always", "prefix_cache"])
def test_nan_behind_http_400_is_a_collapse(serve, asked, wrong):
    mock = serve(wrong=wrong, fault=lambda logits: logits * math.nan)
    verdict = wb.audit(mock.side, **asked).verdict
    assert (verdict.status, verdict.position) == ("collapse", len(TEXTS[0]) + 1), verdict
    assert verdict.trigger == (() if wrong == "always" else (wrong,))


def test_a_server_is_asked_for_more_tokens_unless_told(serve, saved):
    mock = serve(canned=[(401, {}, "")] * 3)  # the trace of a failed run has the number too
    for options, tokens in [({}, 32), ({"new_tokens": 8}, 8), ({"prompts": [[5] * 1000]}, 8)]:
        assert wb.capture(mock.side, model=saved[0], **options).manifest.detail.new_tokens == tokens


def test_sglang_behind_a_gateway_is_read_from_its_text(serve, asked):
    mock = serve("sglang", pages={"/generate": "<html>Not here</html>"})
    assert wb.audit(mock.side, **asked).verdict.status == "agree"


def other_text(reply):
    reply["choices"][0]["text"] = "Lorem ipsum"


def cut_to(tokens, counted):
    def edit(reply):
        logprobs = reply["choices"][0]["logprobs"]
        logprobs.update({name: own[:tokens] for name, own in logprobs.items()})
        reply["usage"]["completion_tokens"] = min(counted, reply["usage"]["completion_tokens"])

    return edit


@pytest.mark.parametrize(
    ("edit", "subject"),
    [(other_text, "the text"), (cut_to(2, 2), "the stops"), (cut_to(1, 4), "the decode steps")],
)
def test_right_logprobs_do_not_vouch_for_the_rest_of_a_reply(serve, asked, edit, subject):
    result = wb.audit(serve(edit=edit).side, **asked)
    assert (result.verdict.status, result.gaps[0].subject) == (
        "inconclusive",
        f"{subject} of this run",
    )
    assert ("Lorem ipsum" in repr(result)) == (edit is other_text)


def test_a_server_that_takes_no_ids_is_sent_text(serve, asked):
    assert wb.audit(serve("plain", takes_ids=False).side, **asked).verdict.status == "agree"


def test_the_built_in_prompts_go_at_the_stated_rate(serve, saved, monkeypatch):
    monkeypatch.setattr(client, "PER_SECOND", 20.0)
    mock = serve()
    result = wb.audit(mock.side, model=saved[0], new_tokens=1)
    times = [request[-1] for request in mock.requests]
    assert result.trace_b.manifest.prompts[:3] == list(PROMPTS[:3])
    assert "--prompt" not in result.command
    assert f"{len(times)} requests, at most 4 at once and 20 a second" in result.verdict.labels[-1]
    assert times[-1] - times[0] > (len(times) - 5) / 20 and mock.most_at_once <= 4


def test_the_served_model_is_picked(serve, asked):
    mock = serve(models=["one", "two"])
    with pytest.raises(wb.UsageError, match=r"has one and two\. Pick one"):
        wb.capture(mock.side, **asked)
    assert not wb.capture(f"{mock.side}#two", **asked).failed
    assert mock.requests[-1][2]["model"] == "two"


@pytest.mark.parametrize(
    ("canned", "says"),
    [
        ([(401, {}, {"error": "no"})], "No key was sent: set WORKBENCH_API_KEY"),
        ([(429, {"Retry-After": "0"}, "slow down")] * 5, "busy (HTTP 429: slow down)"),
        ([(429, {"Retry-After": "3600"}, "")], "a wait of 3600 s"),
        ([(200, {}, "<html>Sign in</html>")], "an HTML page"),
        ([(502, {"Retry-After": "0"}, "<html>Bad gateway</html>")] * 5, "HTTP 502: an HTML page"),
        ([(200, {}, {"data": 3})], "lists no model"),
    ],
)
def test_a_server_that_does_not_answer_says_why(serve, asked, canned, says):
    assert says in failure(serve(canned=list(canned)), asked)


@pytest.mark.parametrize("status", [429, 504])
def test_a_busy_server_is_asked_again(serve, asked, status):
    mock = serve(canned=[(status, {"Retry-After": "0.05"}, ""), (200, {}, [{"id": "served"}])])
    assert not wb.capture(mock.side, **asked).failed
    assert mock.requests[0][1]["User-Agent"].startswith("numerics-workbench/")


def test_a_time_out_and_a_refused_connection(serve, asked, monkeypatch):
    monkeypatch.setenv(client.TIMEOUT_VARIABLE, "0.05")
    assert "timed out" in failure(serve(delay=0.3), asked)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = wb.audit(f"endpoint=127.0.0.1:{closed.getsockname()[1]}", **asked)
    assert result.verdict.status == "failed" and "Connection refused" in result.verdict.summary
    assert "Cannot reach" in result.to_markdown() and "Cannot reach" in result._repr_html_()


def _with(*candidates):
    entry = {"id": 5, "top_logprobs": list(candidates)}
    return {"choices": [{"logprobs": {"content": [entry]}}]}


@pytest.mark.parametrize(
    ("reply", "says"),
    [
        ({"choices": [{"text": "a", "logprobs": None}]}, "has no logprobs"),
        (_with(), "has no logprobs"),
        ({"choices": [{"logprobs": [1]}]}, "not an object"),
        (_with(5), "not a list of objects"),
        (_with({"id": 5, "logprob": -1}, {"id": 5, "logprob": -2}), "same token twice"),
        (_with({"id": 999, "logprob": -1}), "outside the checkpoint's vocabulary"),
        (_with({"id": {}, "logprob": -1}), "not a whole number"),
        (_with({"id": 5, "logprob": "high"}), "not a number"),
        (_with({"id": 5, "logprob": 12.5}), "may be logits"),
        (_with({"token": "\ufffd", "logprob": -1}), "ambiguous"),
        (_with({"token": "word", "logprob": -1}), "not in the checkpoint's vocabulary"),
        ({"usage": {"prompt_tokens": 1}}, "read 1 tokens where the prompt has 18"),
    ],
)
def test_an_unusable_reply_says_why(serve, asked, reply, says):
    assert says in failure(serve(edit=lambda _: reply), asked)


def test_logprobs_of_null_are_a_collapse(serve, asked):
    mock = serve(edit=lambda _: _with({"id": 5, "logprob": None}))
    result = wb.audit(mock.side, **asked)
    assert result.verdict.status == "collapse" and "inf or NaN" in result.verdict.summary
    assert result.plot().axes


def test_sentencepiece_tokens_are_read_from_their_text():
    class Pieces:
        def get_vocab(self):
            return {"<0x0A>": 0, "<0x61>": 1, "a": 2, "▁a": 3, "▁b": 4, " b": 5}

    vocabulary = Vocabulary(Pieces(), 6)
    assert [vocabulary.id_of({"token": text}) for text in ("\n", "a", " a")] == [0, 2, 3]
    assert vocabulary.id_of({"token": "?", "bytes": [32, 97]}) == 3
    with pytest.raises(AmbiguousError):
        vocabulary.id_of({"token": " b"})


def test_a_token_that_lost_its_space_is_not_taken_for_another():
    class Pieces:
        def get_vocab(self):
            return {"<0x0A>": 0, "a": 1, "▁a": 2, "▁b": 3}

        def decode(self, ids):
            return "\naab"[ids[0]]

    vocabulary = Vocabulary(Pieces(), 4)
    assert [vocabulary.id_of({"token": text}) for text in "ab"] == [1, 3]
    vocabulary.notice(["b", "a"], "b a")
    with pytest.raises(AmbiguousError):
        vocabulary.id_of({"token": "a"})


def test_no_key_is_kept_or_sent_on(serve, asked, monkeypatch, tmp_path, cli):
    mock, elsewhere = serve(), serve()
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    out, words = tmp_path / "t.zip", [asked["model"], "--prompt", "Hi", "--new-tokens", 2]
    for login, header in [("", f"Bearer {KEY}"), ("me:pw9@", "Basic bWU6cHc5")]:
        side = mock.side.replace("//", f"//{login}")
        status, *said = cli("capture", *words, "--config", side, "--out", out)
        assert status == 0 and mock.requests[-1][1]["Authorization"] == header
        mock.canned = [(500, {}, f"no such header: {header}")]
        status, *more = cli("audit", *words, "--config", side, "--json", tmp_path / "r.json")
        kept = zipfile.ZipFile(out).read("manifest.json").decode()
        everything = "".join([*said, *more, kept, (tmp_path / "r.json").read_text()])
        assert status == 1 and not any(s in everything for s in (KEY, "pw9", "bWU6cHc5"))
    mock.canned = [(307, {"Location": f"{elsewhere.url}/models"}, "")]
    assert "no redirect is followed" in failure(mock, asked) and not elsewhere.requests


def test_a_server_is_asked_anew_and_never_for_a_trace(serve, asked, tmp_path):
    mock, before = serve(), cache.describe()
    first = wb.capture(mock.side, **asked, out=tmp_path / "t.zip")
    requests = len(mock.requests)
    result = wb.audit(first.path, **asked)
    assert result.verdict.status == "agree" and len(mock.requests) == requests
    wb.capture(mock.side, **asked)
    assert len(mock.requests) == 2 * requests and cache.describe() == before
    with pytest.raises(wb.UsageError, match="cannot be fed tokens"):
        wb.capture(mock.side, model=asked["model"], follow=first)


def test_every_view_of_logprobs(serve, asked, tmp_path):
    mock = serve(wrong="prefix_cache")
    result = wb.audit(mock.side, **asked)
    assert "Prompt 2 (prompt 0 again; prefix_cache)" in repr(result)
    assert "Prompt 0 (alone, batching)" in repr(result)
    assert result.command.count("--prompt ") == 2 and mock.side in result.command
    tokens = result.tokens.dropna()
    assert len(tokens) == 8 * 4
    assert set(tokens[tokens["logprob_error_b"] > 0.2]["conditions"]) == {
        ("prefix_cache",),
        ("batching", "prefix_cache"),
    }
    assert "prefix_cache: WRONG" in [text.get_text() for text in result.plot().axes[0].texts]
    assert Explored(result).overview["logprobs"][2] == "prefix_cache"
    for ask in (result.site, result.inside, result.logit_lens):
        with pytest.raises(wb.UsageError, match="only its logprobs were seen"):
            ask()
    with pytest.raises(wb.UsageError, match="only its logprobs were seen"):
        result.to_reproducer(tmp_path)
    assert result.cure_loads is None and "running server" in result.find_cure().obstacle
    data = result.to_json(tmp_path / "r.json", redact=True).read_text()
    assert json.loads(data)["logprobs"]["b"][2]["conditions"] == ["prefix_cache"]
    page = result.to_html(tmp_path / "r.html", redact=True).read_text()
    assert "private" not in data + page + result.to_markdown(redact=True)


def test_the_widget_asks_a_server_each_time(serve, asked):
    mock = serve()
    bench = wb.Workbench(asked["model"], a=None, b=mock.side, prompts=["Hi"], new_tokens=3)
    bench.run(wait=True)
    assert bench.result.verdict.status == "agree"
    mock.wrong = "always"
    bench.run(wait=True)
    assert bench.result.verdict.status == "diverge"


@pytest.mark.slow
def test_the_report_explores_tokens_and_no_layers(serve, asked, tmp_path):
    path = wb.audit(serve(wrong="prefix_cache").side, **asked).to_html(tmp_path / "r.html")
    with chromium() as browser:
        page, errors = browser.new_page(), []
        page.on("pageerror", errors.append)
        page.goto(path.as_uri())
        page.wait_for_selector(".wb-explored .wb-x-on")
        assert "2 (prefix_cache)" in page.inner_text(".wb-x-text") and not errors
        assert page.is_visible("#explore img") and page.locator(".wb-x-table").count() == 0
