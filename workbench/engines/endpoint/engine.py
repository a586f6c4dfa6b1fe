"""Ask a running server each prompt alone, again, and among others, and keep its logprobs."""

from __future__ import annotations

import json
import os
import shlex
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

from workbench.base.errors import UsageError
from workbench.base.files import read_json
from workbench.base.privacy import Scrubber
from workbench.base.text import count, listing
from workbench.checkpoint.architecture import dimension
from workbench.checkpoint.locate import Checkpoint
from workbench.checkpoint.skeleton import load_config, unknown_type
from workbench.config.conditions import BATCHING, PREFIX_CACHE
from workbench.config.engines import PASTED
from workbench.config.pairs import join_pairs
from workbench.config.settings import Config
from workbench.engines import tokens
from workbench.engines.endpoint import client
from workbench.engines.endpoint.asking import Answer, Asking
from workbench.engines.endpoint.client import Client, ServerError
from workbench.engines.endpoint.completions import Completions
from workbench.engines.endpoint.precision import Precision, told, with_stated
from workbench.engines.endpoint.tokenising import Tokenising
from workbench.engines.endpoint.vocabulary import Vocabulary
from workbench.engines.task import EngineError, Progress, Task
from workbench.formats.kv_cache import BLOCK_CACHES, KV_DTYPES
from workbench.recorder.facts import describe_model
from workbench.recorder.logprobs import ROOT_MODULE, record_logprobs
from workbench.recorder.tokenizers import Tokenizer, decode, with_pieces
from workbench.trace.schema import LOGPROBS, Detail, Outcome, Sequence
from workbench.trace.spool import Spool


class EndpointEngine:
    where: tuple[str | None, int | None] = (None, None)

    def __init__(
        self, config: Config, checkpoint: Checkpoint, tokenizer: Tokenizer | str | None
    ) -> None:
        caches = [*KV_DTYPES, *BLOCK_CACHES]
        if (config.kv_cache_dtype or "auto").lower() not in ("auto", *caches):
            raise UsageError(
                f"A server's kv_cache_dtype can be {', '.join(caches)} or auto. "
                "For a 16-bit cache, leave it out."
            )
        self.config, self._checkpoint, self.loaded = config, checkpoint, False
        base, _, self._wanted = str(config.endpoint).partition("#")
        self._client = Client(base, getattr(config.endpoint, "login", None))
        folder = checkpoint.folder
        self._stored: dict[str, Any] = (
            read_json(folder / "config.json")
            if unknown_type(folder)
            else load_config(folder).to_dict()
        )
        if isinstance(tokenizer, str) and not (tokenizer := tokens.load_tokenizer(tokenizer)):
            raise UsageError("Cannot load the tokenizer that was named. Check the name.")
        self._tokenizer: Any = (
            tokenizer
            or tokens.tokenizer_in(folder)
            or tokens.load_tokenizer(checkpoint.name, revision=checkpoint.revision)
        )
        if not (size := dimension(self._stored, "vocabulary")):
            raise UsageError(f"The config.json of {config.model} gives no vocab_size. Add it.")
        self._vocabulary = Vocabulary(self._tokenizer, size)

    def run(self, task: Task, spool: Spool, progress: Progress) -> None:
        if task.new_tokens < 1:
            raise UsageError("A server gives logprobs only for new tokens. Ask for one or more.")
        if task.repeats > 1:
            raise UsageError(
                "A server is asked each prompt several times anyway. Leave repeats out."
            )
        # Another trace of logprobs has each prompt once for each condition.
        prompts = [*{json.dumps(p): p for p in task.prompts}.values()] if task.follow else None
        own = replace(task, prompts=prompts or task.prompts, follow=None)
        sequences = tokens.prepare(own, self._tokenizer, self._stored)
        spool.note(
            model=describe_model(
                self.config.model, self._checkpoint, self._stored, self._tokenizer
            ),
            sequences=sequences,
            effective=self._effective(self._with_stated(Precision())),
            detail=Detail(LOGPROBS, task.new_tokens),
        )
        try:
            self._record(sequences, task, spool, progress)
        except ServerError as error:
            stage: Any = "runtime" if self.loaded else "load"
            raise EngineError(
                Outcome("failed", stage, str(error), exception=type(error).__name__)
            ) from None

    def _with_stated(self, precision: Precision) -> Precision:
        return with_stated(precision, self.config, bool(self._stored.get("quantization_config")))

    def _effective(self, precision: Precision) -> dict[str, str]:
        return {"engine": self.config.engine, **precision.effective()}

    def _served(self) -> dict[str, Any]:
        """The one model that it has, or the one that was named, or the one of our name."""
        listed = self._client.call("models").get("data")
        models = [m for m in listed if isinstance(m, dict)] if isinstance(listed, list) else []
        models = [model for model in models if isinstance(model.get("id"), str)]
        if not models:
            raise ServerError(f"{self._client.base}/models lists no model. Check the address.")

        def short(name: object) -> str:
            return os.path.basename(str(name).rstrip("/")).lower()

        ours = str(self.config.model)
        choices = [
            [model for model in models if model["id"] == ours],
            [model for model in models if not model.get("parent")],  # adapters have one
            [m for m in models if short(ours) in (short(m["id"]), short(m.get("root")))],
        ]
        if self._wanted:
            choices = [[model for model in models if model["id"] == unquote(self._wanted)]]
        if found := next((own[0] for own in choices if len(own) == 1), None):
            return found
        names = self._client.quoted(listing(model["id"] for model in models))
        raise UsageError(f"The server has {names}. Pick one: endpoint={self._client.base}#NAME.")

    def _record(
        self, sequences: list[Sequence], task: Task, spool: Spool, progress: Progress
    ) -> None:
        progress("connecting", 0, 1)
        served = self._served()
        self.loaded = True
        precision, new_tokens = self._with_stated(told(self._client, served)), task.new_tokens
        labels, prompts = [precision.label()], [s.prompt_ids for s in sequences]
        completions = Completions(self._client, served, self._vocabulary, self._tokenizer)
        asking = Asking(self._client, completions, new_tokens, progress)
        if task.conditions is None:
            asked = asking.as_given(prompts)
        else:  # a search asks each of its prompts once
            asked = asking.once(prompts, BATCHING in task.conditions[0])
        if asked[0].may_be_cached and not task.follow:
            labels.append(
                f"its prefix cache cannot be kept out, so from prompt {len(asked)} on, each was "
                "asked again behind a random start"
            )
            asked += asking.anew(prompts, self._tokenizer, self._vocabulary.size)
        assert completions.dialect is not None
        # Last, since it may take a completion, which would fill the prefix cache.
        tokenising = Tokenising(self._client, served["id"], completions.dialect.takes_extensions)
        sequences = [tokenising.as_served(sequence) for sequence in sequences]
        context = served.get("max_model_len")
        answered = [self._answered(sequences[answer.prompt], answer) for answer in asked]
        if not completions.dialect.takes_extensions:
            labels.append(
                "it takes only OpenAI's own fields, so its default repetition penalty could not "
                "be switched off"
            )
        if withheld := [n for n, answer in enumerate(asked) if answer.reply.withheld]:
            labels.append(
                f"it could not send the NaN in its answer to prompt {listing(withheld)}, so "
                "token 0 stands in for the last token there"
            )
        gaps = tuple(self._gaps(asked, new_tokens, asking.turned_away))
        if getattr(self._tokenizer, "chat_template", None) and not any(
            isinstance(s.prompt[0], dict) for s in sequences
        ):
            labels.append("no prompt was a chat, so its chat template was not checked")
        labels.append(self._traffic(asked))
        about = {"served model": served["id"], "server": served.get("owned_by") or "unknown"}
        spool.note(
            sequences=answered,
            modules=[ROOT_MODULE],
            labels=labels,
            effective=self._effective(precision),
            environment={name: self._client.quoted(value) for name, value in about.items()},
            detail=Detail(
                LOGPROBS,
                new_tokens,
                gaps=gaps,
                next_step=self._next_step(served, precision),
                limits={"context": context} if type(context) is int and context > 0 else {},
            ),
        )
        record_logprobs(spool, answered, [a.reply.best for a in asked], self._vocabulary.size)

    def _gaps(
        self, asked: list[Answer], new_tokens: int, turned_away: int
    ) -> Iterator[tuple[str, str, str]]:
        """Right logprobs do not vouch for the rest of a reply."""
        replies, ends = [answer.reply for answer in asked], self._end_tokens()
        if other := [n for n, reply in enumerate(replies) if reply.other_text is not None]:
            why = f"for prompt {listing(other)} it does not spell the tokens that have the logprobs"
            yield "the text", why, "Check the server's tokenizer, and what it does to its output."
        # Some servers list no logprobs for the end of the text, which then starts the next reply.
        early = [
            n
            for n, r in enumerate(replies)
            if any(not ends & {*r.ids[at - 1 : at + 1]} for at in r.ends)
        ]
        if early:
            why = f"for prompt {listing(early)} it stopped early, at a token that ends no text"
            yield "the stops", why, "Check the server's stop strings and its limit on tokens."
        if new_tokens > 1 and not any(reply.decoded or reply.withheld for reply in replies):
            why = "no reply had logprobs for a second token, so only prefills were judged"
            yield "the decode steps", why, "Use prompts that it answers at more length."
        if 2 * turned_away >= sum(BATCHING in answer.meant for answer in asked):
            why = "it turned half of the concurrent requests away, so they may have run alone"
            yield "the batches", why, "Ask again when it is less busy, or raise its limit."

    def _end_tokens(self) -> set[int | None]:
        """llama.cpp also ends a text at several of a tokenizer's added tokens."""
        file = self._checkpoint.folder / "generation_config.json"
        configs = [self._stored, self._stored.get("text_config") or {}]
        given = [
            c.get("eos_token_id") for c in (*configs, read_json(file) if file.exists() else {})
        ]
        ids = {token for own in given for token in (own if isinstance(own, list) else [own])}
        return ids | {*getattr(self._tokenizer, "get_added_vocab", dict)().values()}

    def _answered(self, sequence: Sequence, answer: Answer) -> Sequence:
        reply, sequence = answer.reply, replace(sequence, prompt_ids=answer.sent)
        ids, text = tuple(reply.ids), decode(reply.ids, self._tokenizer)
        text = text if reply.other_text is None else self._client.quoted(reply.other_text)
        sequence = replace(sequence, fed_ids=ids, free_ids=ids, text=text, conditions=answer.met)
        return with_pieces(sequence, self._tokenizer)

    def _traffic(self, asked: list[Answer]) -> str:
        hits = [answer.reply.cached for answer in asked if PREFIX_CACHE in answer.meant]
        cache = (
            "it reports no cache hits, so prefix_cache means only that a prompt was repeated"
            if None in hits
            else f"{sum(map(bool, hits))} of {count(len(hits), 'repeat')} hit its prefix cache"
        )
        return (
            f"a running server: {count(self._client.requests, 'request')}, at most "
            f"{client.AT_ONCE} at once and {client.PER_SECOND:g} a second; {cache}"
        )

    def _next_step(self, served: dict[str, Any], precision: Precision) -> str:
        dtype = precision.knows_dtype and not precision.is_in_blocks and precision.dtype
        cache = precision.kv_cache_dtype in KV_DTYPES and precision.kv_cache_dtype
        known = {"engine": PASTED, "dtype": dtype, "kv_cache_dtype": cache}
        config = join_pairs({key: value for key, value in known.items() if value})
        words = ["capture", str(self.config.model), "--out", "modules.zip", "--config", config]
        step = "On a spare machine, with these prompts and the server's other settings, run:"
        if served.get("owned_by") != PASTED:
            step = "If it runs on PyTorch, hook it with `workbench bundle`. If it is vLLM, run:"
        return Scrubber().text(f"{step} workbench {shlex.join(words)}")
