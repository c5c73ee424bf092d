"""Changing the JSON-RPC messages in an answer, whether it is plain JSON or an event stream."""

from typing import Protocol

from msgspec.structs import replace

from mcp_gate.errors import Reason, Refusal
from mcp_gate.model import UserKey
from mcp_gate.protocol import sse
from mcp_gate.relay.upstream import Answer, Body
from mcp_gate.scanner import LARGE, apart, give_way

MAX_MESSAGE = 32 * 1024 * 1024


class Rewriter(Protocol):
    def passes(self, event_name: bytes) -> bool:
        """Whether an event that is no message goes on."""

    def concerns(self, data: bytes) -> bool:
        """Whether a message, or the start of a huge one, has to be looked at."""

    def rewrite(self, data: bytes) -> bytes | None:
        """The message to send instead: None sends it as it is, and no bytes drop its event."""


def rewritten(answer: Answer, rewriter: Rewriter, user: UserKey) -> Answer:
    """An answer that cannot be read is refused, never passed on unchanged."""
    body = answer.body
    if answer.status >= 300:
        return answer
    if answer.headers.get("Content-Encoding", "identity").lower() != "identity":
        answer.close()
        raise Refusal(Reason.upstream_broken, "an answer to filter is compressed, though unasked")
    if isinstance(body, bytes) and not (answer.is_events or rewriter.concerns(body)):
        return answer
    answer.headers.pop("Content-Length", None)
    messages = _Events(rewriter) if answer.is_events else _Json(rewriter)
    if isinstance(body, bytes):
        return replace(answer, body=messages.feed(body) + messages.finish())
    return replace(answer, body=_Rewritten(body, messages, user))


class _Json:
    def __init__(self, rewriter: Rewriter) -> None:
        self._rewriter = rewriter
        self._held = bytearray()
        self._passing = False

    @property
    def held(self) -> int:
        return len(self._held)

    def may_end(self, chunk: bytes) -> bool:
        return False

    def feed(self, chunk: bytes) -> bytes:
        if self._passing:
            return chunk
        self._held += chunk
        if len(self._held) <= MAX_MESSAGE:
            return b""
        self._passing = True
        return _oversized(self._take(), self._rewriter)

    def finish(self) -> bytes:
        return _changed(data := self._take(), self._rewriter) or data

    def _take(self) -> bytes:
        held, self._held = self._held, bytearray()
        return bytes(held)


class _Events:
    def __init__(self, rewriter: Rewriter) -> None:
        self._rewriter = rewriter
        self._splitter = sse.Splitter()
        self._passing = False  # Inside an event whose start has gone out.

    @property
    def held(self) -> int:
        return len(self._splitter)

    def may_end(self, chunk: bytes) -> bool:
        return sse.may_end_event(chunk)

    def feed(self, chunk: bytes) -> bytes:
        ready = b"".join(map(self._event, self._splitter.feed(chunk)))
        if self._passing:
            return ready + self._splitter.flush()
        if len(self._splitter) > MAX_MESSAGE:
            self._passing = True
            return ready + _oversized(self._splitter.flush(), self._rewriter)
        return ready

    def finish(self) -> bytes:
        return self._event(self._splitter.flush())

    def _event(self, event: bytes) -> bytes:
        if self._passing:
            self._passing = False
            return event
        if (name := sse.field(event, b"event")) not in (b"", b"message"):
            if not self._rewriter.passes(name):
                return b""
            if b'"result"' not in event:
                return event  # Such as a server's own ping, which need not be JSON.
        data = _changed(sse.field(event, b"data"), self._rewriter)
        return event if data is None else data and sse.with_data(event, data)


class _Rewritten:
    def __init__(self, body: Body, messages: _Json | _Events, user: UserKey) -> None:
        self._body = body
        self._messages = messages
        self._user = user

    async def read(self) -> bytes:
        messages, user = self._messages, self._user
        while chunk := await self._body.read():
            # Only a step that reads a large message waits its turn, not each that adds to one.
            is_heavy = messages.held > LARGE and (
                messages.may_end(chunk) or messages.held + len(chunk) > MAX_MESSAGE
            )
            ready = await apart(user, messages.feed, chunk) if is_heavy else messages.feed(chunk)
            if ready:
                return ready
        return await apart(user, messages.finish) if messages.held > LARGE else messages.finish()

    def close(self) -> None:
        self._body.close()


def _changed(data: bytes, rewriter: Rewriter) -> bytes | None:
    give_way()
    if not (data.strip() and rewriter.concerns(data)):
        return None
    give_way()
    return rewriter.rewrite(data)


def _oversized(start: bytes, rewriter: Rewriter) -> bytes:
    """A huge tool result streams on in bounded memory. A huge list cannot be filtered."""
    if rewriter.concerns(start):
        raise Refusal(Reason.upstream_broken, "a message to filter is larger than 32 MiB")
    return start
