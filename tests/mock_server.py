"""A small OpenAI-compatible server on loopback, which speaks as vLLM, SGLang, llama.cpp or none."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"
_STANDARD = {"model", "prompt", "messages", "max_tokens", "logprobs", "logit_bias"}
_STANDARD |= {"temperature", "top_p", "frequency_penalty", "presence_penalty"}


class Mock:
    """`wrong` names the condition under which its logits are shifted, from the third token on.

    `canned` replies, each a status, headers and a body, go out first. `edit` changes a completion.
    `pages` are its other routes, and `card` is more of its entry in /v1/models. `report` is what
    it does to its logprobs. With `fault`, the wrong logits are that function's.
    """

    def __init__(self, model, tokenizer, dialect="vllm", **settings):
        self.model, self.tokenizer, self.dialect = model, tokenizer, dialect
        self.wrong, self.template, self.most, self.eos = None, TEMPLATE, 20, None
        self.models, self.canned, self.edit, self.delay = ["served"], [], None, 0
        self.takes_ids, self.has_chat, self.penalty = True, True, 0
        self.pages, self.card, self.report = {}, {}, lambda values: values
        self.fault, self.salted = lambda logits: logits.roll(1), dialect in ("vllm", "sglang")
        vars(self).update(settings)
        self.requests, self._cache, self._open, self._lock = [], set(), 0, threading.Lock()
        self.most_at_once = 0
        mock = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                body = json.loads(raw or "{}")
                mock.requests.append((self.path, dict(self.headers), body, time.monotonic()))
                time.sleep(mock.delay)
                canned = mock.canned and mock.canned.pop(0)
                status, headers, reply = canned or mock._answer(self.path, body)
                data = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
                self.send_response(status)
                for name, value in {**headers, "Content-Length": len(data)}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(data)

            do_GET = do_POST

            def log_message(self, *args):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *args: None  # a client that timed out has hung up
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"
        self.side = f"endpoint={self.url}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def _rendered(self, chat):
        return self.tokenizer.apply_chat_template(chat, chat_template=self.template, tokenize=False)

    def _answer(self, path, body):
        def ids(text):
            return self.tokenizer(text)["input_ids"]

        chat, route = body.get("messages"), (self.dialect, path)
        if path == "/v1/models":
            cards = [{"id": name, "owned_by": self.dialect, **self.card} for name in self.models]
            return 200, {}, {"data": cards}
        if path in self.pages:
            return 200, {}, self.pages[path]
        if route == ("sglang", "/generate") and self.takes_ids:
            return 200, {}, self._generate(body)
        if route in (("vllm", "/tokenize"), ("sglang", "/tokenize")):
            return 200, {}, {"tokens": ids(self._rendered(chat) if chat else body["prompt"])}
        if route == ("llamacpp", "/tokenize"):
            return 200, {}, {"tokens": ids(body.get("content", ""))}
        if route == ("llamacpp", "/apply-template"):
            return 200, {}, {"prompt": self._rendered(chat)}
        if path == "/v1/chat/completions" and self.has_chat:
            return 200, {}, {"usage": {"prompt_tokens": len(ids(self._rendered(chat)))}}
        if path != "/v1/completions":
            return 404, {}, {"detail": "Not Found"}
        if self.dialect == "plain" and set(body) - _STANDARD:
            return 400, {}, {"error": {"message": "Unrecognized request argument"}}
        if body.get("logprobs", 0) > self.most:
            return 400, {}, {"error": {"message": f"logprobs must be at most {self.most}"}}
        if self.salted and not isinstance(body.get("cache_salt", ""), str):
            return 400, {}, {"error": {"message": "cache_salt must be a non-empty string"}}
        prompt = body["prompt"]
        if not (self.takes_ids or isinstance(prompt, str)):
            return 400, {}, {"error": {"message": "prompt must be a string"}}
        with self._lock:
            self._open += 1
            self.most_at_once = max(self.most_at_once, self._open)
        time.sleep(
            0.15 * (self.wrong in ("batching", "both", "either"))
        )  # for the others to arrive
        with self._lock, torch.no_grad():
            reply = self._complete(ids(prompt) if isinstance(prompt, str) else prompt, body)
            self._open -= 1
        try:
            json.dumps(reply, allow_nan=self.dialect != "vllm")
        except ValueError as error:
            return 400, {}, {"error": {"message": str(error), "type": "BadRequestError"}}
        return 200, {}, (self.edit and self.edit(reply)) or reply

    def _generate(self, body):
        asked = {"max_tokens": body["sampling_params"]["max_new_tokens"]}
        asked |= {"logprobs": body["top_logprobs_num"], "cache_salt": body["cache_salt"]}
        with self._lock, torch.no_grad():
            steps, is_hit = self._steps(body["input_ids"], asked)
        meta = {
            "output_token_logprobs": [[best[0][1], token, None] for token, best in steps],
            "output_top_logprobs": [[[v, t, None] for t, v in best] for _, best in steps],
            "prompt_tokens": len(body["input_ids"]),
            "completion_tokens": len(steps),
            "cached_tokens": (len(body["input_ids"]) - 1) * is_hit,
        }
        return {"meta_info": meta}

    def _steps(self, prompt, body):
        key = (tuple(prompt), body.get("cache_salt") if self.salted else None)
        is_hit = key in self._cache and (self.dialect != "llamacpp" or body.get("cache_prompt"))
        self._cache.add(key)
        met = {"always": True, "prefix_cache": is_hit, "batching": self._open > 1}
        met["both"], met["either"] = is_hit and met["batching"], is_hit or met["batching"]
        ids, steps = list(prompt), []
        while len(steps) < body["max_tokens"] and (not steps or ids[-1] != self.eos):
            logits = self.model(torch.tensor([ids])).logits[0, -1].float()
            logits = self.fault(logits) if met.get(self.wrong) and len(steps) > 1 else logits
            logits[ids] -= self.penalty * ("repetition_penalty" not in body)
            values, best = logits.log_softmax(-1).topk(body.get("logprobs", 1))
            ids.append(int(next(iter(body.get("logit_bias", best)))))
            steps.append((ids[-1], list(zip(best.tolist(), self.report(values).tolist()))))
        return steps, bool(is_hit)

    def _complete(self, prompt, body):
        steps, is_hit = self._steps(prompt, body)
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(steps)}
        if self.dialect == "llamacpp":
            usage["prompt_tokens_details"] = {"cached_tokens": (len(prompt) - 1) * is_hit}
        return {"choices": [{"logprobs": self._logprobs(steps)}], "usage": usage}

    def _logprobs(self, steps):
        if self.dialect == "llamacpp":
            return {
                "content": [
                    {"id": token, "top_logprobs": [{"id": t, "logprob": v} for t, v in best]}
                    for token, best in steps
                    if self.tokenizer.decode([token]).isascii()
                ]
            }
        name = "token_id:{}".format if self.dialect == "vllm" else self._text
        tops = [{name(token): value for token, value in best} for _, best in steps]
        return {"tokens": [name(token) for token, _ in steps], "top_logprobs": tops}

    def _text(self, token):
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        piece = self.tokenizer.convert_ids_to_tokens(token)
        byte = next(b for b, letter in bytes_to_unicode().items() if letter == piece)
        return chr(byte) if byte < 128 or self.dialect == "sglang" else f"bytes:\\x{byte:02x}"
