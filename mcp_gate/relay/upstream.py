"""What every transport offers to the pipeline."""

from collections.abc import Callable
from typing import Protocol

from msgspec import Struct

from mcp_gate.errors import Refusal
from mcp_gate.model import Caller, Credential, Message
from mcp_gate.protocol.headers import EVENT_STREAM, JSON, media_type

CHUNK = 256 * 1024


class Outbound(Struct, frozen=True):
    """A request that has passed every check."""

    method: str
    headers: dict[str, str]  # The client's, as far as they may be forwarded, by lower-case name.
    message: Message
    session: str | None  # The upstream's own id.
    caller: Caller


class Body(Protocol):
    """The body of an answer that is still arriving."""

    async def read(self) -> bytes:
        """The next bytes, or none at the end. Raises a Refusal if the answer broke off."""

    def close(self) -> None:
        """Let go of the upstream. Before the end, this cancels the request."""


class Prefixed:
    """Some bytes, and then a body."""

    def __init__(self, start: bytes, rest: bytes | Body = b"") -> None:
        self._start = memoryview(start + rest if isinstance(rest, bytes) else start)
        self._rest = None if isinstance(rest, bytes) else rest

    async def read(self) -> bytes:
        if self._start:
            chunk, self._start = self._start[:CHUNK], self._start[CHUNK:] or memoryview(b"")
            return bytes(chunk)
        return await self._rest.read() if self._rest else b""

    def close(self) -> None:
        if self._rest:
            self._rest.close()


class Answer(Struct, frozen=True):
    status: int
    headers: dict[str, str]  # The upstream's, as far as they may be passed on, by title-case name.
    session: str | None  # The upstream's own id.
    body: bytes | Body
    failure: Callable[[], Refusal | None] | None = None  # Why a body ended early, though cleanly.

    @property
    def is_events(self) -> bool:
        content_type = self.headers.get("Content-Type", JSON)
        return content_type != JSON and media_type(content_type) == EVENT_STREAM

    def close(self) -> None:
        if not isinstance(self.body, bytes):
            self.body.close()


class Upstream(Protocol):
    async def send(self, request: Outbound, credential: Credential) -> Answer | None:
        """The answer, or None if the upstream rejected the credential."""
