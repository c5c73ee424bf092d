"""The messages that wait for one HTTP response."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from typing import Self

from mcp_gate.errors import Refusal
from mcp_gate.relay.stdio.frames import Frame

MAX_QUEUED = 1024 * 1024
MAX_CHUNK = 256 * 1024


class Stream:
    """A Body of server-sent events.

    `on_full` tells whether the client has fallen behind, and `on_close` that it is gone.
    """

    def __init__(
        self,
        on_full: Callable[["Stream", bool], None],
        on_close: Callable[["Stream"], None],
        *,
        takes_events: bool,
        is_listening: bool,
    ) -> None:
        self.takes_events = takes_events  # Else the client wants the answer and nothing more.
        self.is_listening = is_listening
        self.is_finished = False
        self.answer: Frame | None = None  # The latest, as the server wrote it.
        self.has_begun = False  # Whether the server has said anything on it.
        self.failure: Refusal | None = None  # What cut it short.
        self.deadline: asyncio.TimerHandle | None = None
        self._on_full, self._on_close = on_full, on_close
        self._lines: deque[bytes] = deque()
        self._is_closed = False
        self._queued = 0
        self._unsent = memoryview(b"")
        self._changed = asyncio.Event()

    def put(self, line: bytes) -> None:
        self.has_begun = True
        self._queue(line)

    def fail(self, refusal: Refusal, errors: Iterable[bytes]) -> None:
        """`errors` tell a client whose response is under way."""
        self.failure = Refusal(refusal.reason, refusal.detail)
        for line in errors:
            self._queue(line)

    def finish(self) -> None:
        """Nothing more will be put."""
        self.is_finished = True
        self._changed.set()
        if self.deadline:
            self.deadline.cancel()

    async def ready(self) -> None:
        while not (self._lines or self.is_finished):
            self._changed.clear()
            await self._changed.wait()

    def sole_answer(self) -> bytes | Self | None:
        """The server's answer, if that is all there is to send. A large one is to be read."""
        if not self.answer or len(self._lines) != 1:
            return None
        if self._queued <= MAX_QUEUED:
            return self._lines[0]
        self._unsent, self._queued = memoryview(self._lines.pop()), 0
        return self

    async def read(self) -> bytes:
        if not self._unsent:
            await self.ready()
            events = [b"event: message\ndata: %b\n\n" % line for line in self._lines]
            self._unsent = memoryview(b"".join(events))
            self._lines.clear()
            self._queued = 0
        chunk = bytes(self._unsent[:MAX_CHUNK])
        # An empty slice would keep the whole buffer alive.
        self._unsent = self._unsent[MAX_CHUNK:] or memoryview(b"")
        self._report()
        return chunk

    def close(self) -> None:
        if not self.is_finished:
            self._on_close(self)
        self._is_closed = True
        self._lines.clear()
        self._queued, self._unsent = 0, memoryview(b"")
        self._report()

    def _queue(self, line: bytes) -> None:
        if not self._is_closed:
            self._lines.append(line)
            self._queued += len(line)
            self._changed.set()
            self._report()

    def _report(self) -> None:
        self._on_full(self, self._queued + len(self._unsent) > MAX_QUEUED)
