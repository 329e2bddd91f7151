"""Chat completions over HTTP, with a limit on concurrency and bounded retries."""

import asyncio
import logging
import os
import random
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from email.utils import parsedate_to_datetime

import httpx2

from baton.config.schema import JudgeConfig
from baton.errors import ConfigError, RewardError

logger = logging.getLogger(__name__)

_FIRST_WAIT_S = 1.0
_LONGEST_WAIT_S = 60.0
_OUTAGE = 8  # requests in a row that use up their retries
_SUSPECT = 3  # refusals in a row, after which a harmless text tells whether the texts are the cause
_HARMLESS = "Reply with the word OK."
_CLOSE_TIMEOUT_S = 5.0
_WARN_EVERY_S = 60.0
_FIXES = {  # for statuses that every other request would get too
    401: "Check the API key in the variable that judge.key_env names.",
    402: "Check the account's credit.",
    404: "Check judge.model, and that judge.url is the API's base, which often ends in /v1.",
    405: "Check that judge.url is the API's base, which often ends in /v1.",
}


class NoReplyError(Exception):
    """One request has failed for good. Others may do better."""


class RefusedError(Exception):
    """The judge has answered, but not about this text, which may be why."""


class _BusyError(Exception):
    def __init__(self, cause: str, wait_s: float = 0.0) -> None:
        super().__init__(cause)
        self.wait_s = wait_s


class JudgeClient:
    """Requests run on a thread of their own.

    The caller's event loop stands still during a local update, which would time them out, and it
    is replaced when the trainers restart.
    """

    def __init__(self, config: JudgeConfig) -> None:
        assert config.url
        self._config, self._key = config, _read_key(config.key_env)
        self._url = config.url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        settings = {"model": config.model} | config.kwargs
        self._settings = {key: value for key, value in settings.items() if value is not None}
        self._is_greedy = "temperature" not in config.kwargs  # until the server refuses that
        self._given_up = 0  # since the last answer
        self._refused = 0  # since the last request that the server took
        self._warn_at = 0.0
        self._jitter = random.Random()  # checkpoints hold the global generator

    def open(self) -> None:
        started: Future[None] = Future()
        self._client = httpx2.AsyncClient(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=None,  # its limits are for each read, so a trickle would never reach them
            limits=httpx2.Limits(
                max_connections=None, max_keepalive_connections=self._config.concurrency
            ),
        )
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._serve(started)), name="baton-judge", daemon=True
        )
        self._thread.start()
        started.result(_CLOSE_TIMEOUT_S * 12)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join(_CLOSE_TIMEOUT_S)

    async def ask(self, text: str) -> str:
        """The judge's reply. RewardError means that no request can succeed."""
        future = asyncio.run_coroutine_threadsafe(self._in_turn(text), self._loop)
        return await asyncio.wrap_future(future)

    async def _serve(self, started: Future[None]) -> None:
        self._loop, self._closing = asyncio.get_running_loop(), asyncio.Event()
        self._slots = asyncio.Semaphore(self._config.concurrency)
        self._probing = asyncio.Lock()
        self._fatal: str | None = None
        started.set_result(None)
        async with self._client:
            await self._closing.wait()
            requests = asyncio.all_tasks() - {asyncio.current_task()}
            for request in requests:
                request.cancel()
            await asyncio.gather(*requests, return_exceptions=True)

    async def _in_turn(self, text: str) -> str:
        async with self._slots:  # also while it waits, so that a busy server gets less to do
            if self._fatal:
                raise RewardError(self._fatal)
            try:
                return await self._with_retries(text)
            except RewardError as error:
                self._fatal = str(error)
                raise

    async def _with_retries(self, text: str) -> str:
        retries, backoff_s = self._config.retries, _FIRST_WAIT_S
        for left in range(retries, -1, -1):
            try:
                return await self._reply(text)
            except _BusyError as busy:
                cause, asked_s = str(busy), busy.wait_s
            if left:
                self._warn(cause)
                wait_s = max(backoff_s * self._jitter.uniform(0.5, 1), asked_s)
                await asyncio.sleep(min(wait_s, _LONGEST_WAIT_S))
                backoff_s = min(2 * backoff_s, _LONGEST_WAIT_S)
        failure = f"{self._url} failed with judge.retries={retries} used up: {cause}"
        self._given_up += 1
        if self._given_up >= _OUTAGE:  # or each queued request would sit out its retries too
            raise RewardError(
                f"The judge is down: {_OUTAGE} requests in a row got no answer. Check the server, "
                f"or lower judge.concurrency. {failure}"
            )
        raise NoReplyError(failure)

    async def _reply(self, text: str) -> str:
        response = await self._complete(text)
        if response.is_success:
            return self._content(response)
        self._refused += 1
        async with self._probing:
            if self._fatal:
                raise RewardError(self._fatal)
            if self._refused >= _SUSPECT:
                await self._probe()
        raise RefusedError(f"{self._url} refused the request with {self._cause(response)}")

    async def _probe(self) -> None:
        """Equal refusals prove nothing: all responses to one prompt may be too long."""
        with suppress(_BusyError):  # the next refusal asks again
            if not (response := await self._complete(_HARMLESS)).is_success:
                raise RewardError(
                    f"The judge at {self._url} refuses every request, even a harmless one. Check "
                    "the account, judge.model and judge.kwargs, where null leaves a field out, as "
                    f"in judge.kwargs.temperature=null. It gave {self._cause(response)}"
                )

    async def _complete(self, text: str) -> httpx2.Response:
        """Ask with temperature 0, unless the model takes none, as reasoning models often do."""
        body = self._settings | {"messages": [{"role": "user", "content": text}]}
        if not self._is_greedy:
            return await self._post(body)
        greedy = await self._post(body | {"temperature": 0})
        if greedy.is_success or "temperature" not in greedy.text.lower():
            return greedy
        # A refusal may only be quoting the text. Success without the field shows the cause.
        response = await self._post(body)
        if response.is_success and self._is_greedy:
            self._is_greedy = False
            logger.warning(
                "The judge refuses temperature 0, so it is asked without one, and its verdicts may "
                "vary. Set judge.kwargs.temperature=null to start that way. It gave %s",
                self._cause(greedy),
            )
        return response

    async def _post(self, body: dict[str, object]) -> httpx2.Response:
        """A success, or a refusal that may be about this request alone."""
        config = self._config
        try:
            async with asyncio.timeout(config.timeout_s):
                response = await self._client.post(self._url, json=body)
        except TimeoutError:
            raise _BusyError(f"no reply within judge.timeout_s ({config.timeout_s:g} s).") from None
        except httpx2.RequestError as error:
            raise _BusyError(self._quote(f"{type(error).__name__}: {error}")) from None
        if response.is_success:
            self._given_up = self._refused = 0
            return response
        status, cause = response.status_code, self._cause(response)
        if status in (408, 429) or status >= 500:
            raise _BusyError(cause, _asked_wait_s(response.headers.get("Retry-After", "")))
        if status in _FIXES or status < 400:
            fix = _FIXES.get(status, "Set judge.url to the address that it redirects to.")
            raise RewardError(f"The judge at {self._url} refuses. {fix} It gave {cause}")
        self._given_up = 0
        return response

    def _content(self, response: httpx2.Response) -> str:
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            choice = response.json()["choices"][0]
            if choice.get("finish_reason") == "length":  # "1" may be what is left of "10"
                raise RefusedError("Its reply was cut off. Raise max_tokens in judge.kwargs.")
            if isinstance(content := choice["message"]["content"], str):
                return self._without_key(content)
            raise RefusedError(f"Its reply has no text: {self._quote(response.text)}")
        raise NoReplyError(f"{self._url} gave no chat completion, but {self._quote(response.text)}")

    def _warn(self, cause: str) -> None:
        if time.monotonic() >= self._warn_at:
            self._warn_at = time.monotonic() + _WARN_EVERY_S
            logger.warning("Asking the judge at %s again, after: %s", self._url, cause)

    def _cause(self, response: httpx2.Response) -> str:
        return f"status {response.status_code}, {self._quote(response.text) or 'no text'}"

    def _quote(self, text: str) -> str:
        return " ".join(self._without_key(text).split())[:300]

    def _without_key(self, text: str) -> str:
        """Servers repeat a key that they refuse, in JSON that may escape its slashes."""
        for form in (self._key, self._key.replace("/", "\\/")) if self._key else ():
            text = text.replace(form, "[key]") if len(form) >= 8 else text
        return text


def _read_key(variable: str | None) -> str:
    if variable is None:
        return ""
    key = os.environ.get(variable, "").strip()
    if not key:
        raise ConfigError(
            "The environment variable that judge.key_env names is empty or not set. Export the "
            "API key under that name, or remove judge.key_env if the server needs none."
        )
    if not (key.isascii() and key.isprintable()):  # the client's own error would show it
        raise ConfigError(
            f"The variable {variable} has a line break or a character that no API key has. Export "
            "the key alone."
        )
    return key


def _asked_wait_s(header: str) -> float:
    """Retry-After is a number of seconds or a date."""
    with suppress(ValueError):
        return max(0.0, float(header))
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(header).timestamp() - time.time()
    return 0.0
