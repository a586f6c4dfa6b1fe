"""JSON over HTTP, at a modest rate. It follows no redirect, and no error of its own holds a key."""

from __future__ import annotations

import base64
import json
import math
import os
import re
import threading
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from http.client import HTTPException
from typing import Any
from urllib import request
from urllib.error import HTTPError
from urllib.parse import urlsplit

from workbench import __version__
from workbench.base.errors import UsageError
from workbench.base.privacy import REMOVED

KEY_VARIABLES = ("WORKBENCH_API_KEY", "OPENAI_API_KEY")
TIMEOUT_VARIABLE = "WORKBENCH_ENDPOINT_TIMEOUT"
AT_ONCE = 4
PER_SECOND = 5.0
_TIMEOUT = 120.0
_RETRIES, _LONGEST_WAIT = 4, 30.0
_BUSY = (429, 502, 503, 504)
# Python's json says this of NaN, and vLLM passes it on as HTTP 400 in place of its reply.
_NOT_FINITE = b"Out of range float values are not JSON compliant"
_MOST_BYTES = 64 * 2**20
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|::1")


class ServerError(Exception):
    """The server gave no usable answer. The message says why, and what to do."""


class RefusedError(ServerError):
    """It lacks this route or does not take this request, and may take another."""


class BusyError(ServerError):
    """It has no time for this request."""


class NotFiniteError(ServerError):
    """Its reply held an inf or a NaN, which it could not write as JSON."""


class _NoRedirect(request.HTTPRedirectHandler):
    def redirect_request(self, *args: object, **kwargs: object) -> None:
        return None


def _timeout() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE) or str(_TIMEOUT)
    with suppress(ValueError):
        if 0 < float(text) < 1e6:
            return float(text)
    raise UsageError(f"{TIMEOUT_VARIABLE} is {text!r}. Give a number of seconds, such as 300.")


def _wait_asked(header: str | None, attempt: int) -> float:
    """Retry-After holds seconds or a date."""
    with suppress(ValueError, TypeError):
        if math.isfinite(seconds := float(header or "")):
            return max(seconds, 0.0)
    with suppress(ValueError, TypeError):
        return max(parsedate_to_datetime(header or "").timestamp() - time.time(), 0.0)
    return 2.0**attempt


class Client:
    def __init__(self, base: str, login: str | None) -> None:
        self.base, self.requests, self._timeout = base, 0, _timeout()
        self.turned_away = 0  # requests that had to be sent again
        self._source = next((n for n in KEY_VARIABLES if os.environ.get(n, "").strip()), None)
        key = os.environ[self._source].strip() if self._source else ""
        if re.search(r"[^ -~]", key):
            raise UsageError(f"{self._source} holds a character that no key has. Set it again.")
        self._secrets, self._headers = [key], {"Content-Type": "application/json"}
        self._headers["User-Agent"] = f"numerics-workbench/{__version__}"
        if login:
            user, _, password = login.partition(":")
            key = base64.b64encode(f"{user}:{password}".encode()).decode()
            self._secrets += [key, password or user]
            self._source = "the login in the address"
        if key:
            self._headers["Authorization"] = f"{'Basic' if login else 'Bearer'} {key}"
        is_local = _LOOPBACK.fullmatch(urlsplit(base).hostname or "")
        proxies = request.ProxyHandler({} if is_local else None)
        self._opener = request.build_opener(_NoRedirect, proxies)
        self._lock, self._paid_until = threading.Lock(), 0.0

    def rest(self) -> None:
        """Wait until `AT_ONCE` requests may leave together."""
        time.sleep(max(self._paid_until - time.monotonic(), 0))

    def _take_turn(self) -> None:
        with self._lock:
            now = time.monotonic()
            self._paid_until = max(self._paid_until, now) + 1 / PER_SECOND
            self.requests += 1
            wait = self._paid_until - now - AT_ONCE / PER_SECOND
        time.sleep(max(wait, 0))

    def _url(self, route: str) -> str:
        """A route that starts with a slash lies beside the API's root, as /tokenize does."""
        return self.base.removesuffix("/v1") + route if route[0] == "/" else f"{self.base}/{route}"

    def text(self, route: str) -> str:
        """Empty unless the server has this page."""
        status, _, raw = self._send(self._url(route), None)
        return raw.decode(errors="replace") if status == 200 else ""

    def call(
        self, route: str, body: dict[str, Any] | None = None, patient: bool = True
    ) -> dict[str, Any]:
        """A `patient` call asks a busy server again. A bare list comes back under `data`."""
        url, attempt = self._url(route), 0
        while True:
            status, headers, raw = self._send(url, body)
            if status not in _BUSY or not patient:
                return self._read(url, status, headers, raw)
            wait = _wait_asked(headers.get("Retry-After"), attempt)
            if attempt == _RETRIES or wait > _LONGEST_WAIT:
                how = f"asks for a wait of {wait:.0f} s" if wait > _LONGEST_WAIT else "stays so"
                raise BusyError(
                    f"{url} is busy (HTTP {status}: {self._said(raw)}), and {how}. "
                    "Try later, or with fewer prompts."
                )
            with self._lock:
                self.turned_away += attempt == 0
            attempt += 1
            time.sleep(wait)

    def _send(self, url: str, body: dict[str, Any] | None) -> tuple[int, Any, bytes]:
        self._take_turn()
        data = None if body is None else json.dumps(body).encode()
        try:
            try:
                reply = self._opener.open(
                    request.Request(url, data, self._headers), timeout=self._timeout
                )
            except HTTPError as error:
                reply = error
            with reply:
                return reply.status, reply.headers, reply.read(_MOST_BYTES)
        except (OSError, HTTPException, UnicodeError) as error:
            cause = getattr(error, "reason", None) or error
            if isinstance(cause, TimeoutError):
                raise BusyError(
                    f"{url} timed out, with no answer in {self._timeout:g} s. "
                    f"Raise {TIMEOUT_VARIABLE} if it is only slow."
                ) from None
            raise ServerError(
                f"Cannot reach {url} ({self.quoted(getattr(cause, 'strerror', None) or cause)}). "
                "Check the address, http or https, and that the server is up."
            ) from None

    def _read(self, url: str, status: int, headers: Any, raw: bytes) -> dict[str, Any]:
        if status in (401, 403):  # its own words may quote a part of the key
            sent = f"It was sent {self._source}" if self._source else "No key was sent"
            raise ServerError(
                f"{url} refuses access (HTTP {status}). {sent}: "
                f"set {' or '.join(KEY_VARIABLES)} to this server's API key."
            )
        if 300 <= status < 400:
            target = self.quoted(str(headers.get("Location")).partition("?")[0])
            raise ServerError(
                f"{url} redirects to {target} (HTTP {status}), and no redirect is followed. "
                "If you trust that address, give it as endpoint=."
            )
        if status >= 400 and _NOT_FINITE in raw:
            raise NotFiniteError(f"{url} cannot send its reply, which holds inf or NaN.")
        if status >= 400:
            kind = RefusedError if status < 500 or status == 501 else ServerError
            step = "Check the address." if status in (404, 405) else "See the server's log."
            raise kind(f"{url} answers HTTP {status}: {self._said(raw)}. {step}")
        with suppress(ValueError, RecursionError):
            if isinstance(reply := json.loads(raw), (dict, list)):
                return reply if isinstance(reply, dict) else {"data": reply}
        raise RefusedError(
            f"{url} answers with no JSON object, but with {self._said(raw)}. "
            "Give the address of the API itself, which usually ends in /v1."
        )

    def _said(self, raw: bytes) -> str:
        said: Any = raw.decode(errors="replace").strip()
        if said.startswith("<"):
            return "an HTML page"
        with suppress(ValueError, RecursionError):
            said = json.loads(said)
        for name in ("error", "detail", "message"):
            said = said.get(name, said) if isinstance(said, dict) else said
        return self.quoted(said).rstrip(".") or "an empty reply"

    def quoted(self, said: object) -> str:
        """The server's words, short and without a secret of ours."""
        text = str(said)
        for secret in filter(None, self._secrets):
            text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", REMOVED, text)
        return " ".join(text.split())[:300]
