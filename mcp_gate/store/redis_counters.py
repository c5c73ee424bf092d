"""Counters that replicas share."""

import asyncio
import functools
from hashlib import sha256
from typing import Annotated, NamedTuple

import msgspec

from mcp_gate.errors import Refusal
from mcp_gate.store.counters import Count
from mcp_gate.store.redis import answer_to, redis_client

# The server does nothing else while a script runs.
MAX_BATCH = 100

_ADD = """
local counts = {}
for i, key in ipairs(KEYS) do
    local total = redis.call('INCRBY', key, ARGV[2 * i - 1])
    if redis.call('PTTL', key) < 0 then redis.call('PEXPIRE', key, ARGV[2 * i]) end
    counts[i] = {total, redis.call('PTTL', key)}
end
return counts
"""


class _Addition(NamedTuple):
    name: str
    amount: int
    milliseconds: int
    outcome: asyncio.Future[Count | Refusal]


class RedisCounters:
    """Connects when first used, so the gate starts while Redis is down.

    What is added in one turn of the event loop goes in one command, since a command costs the
    client library more than a request costs the gate.
    """

    def __init__(self, url: str) -> None:
        self._client = redis_client(url)
        self._add = self._client.register_script(_ADD)
        self._batch: list[_Addition] = []
        self._sending: set[asyncio.Task[None]] = set()

    async def add(self, key: str, amount: int, window: float) -> Count:
        name = f"mcp-gate:count:{sha256(key.encode()).hexdigest()[:32]}"  # A key names its user.
        if not 0 < len(self._batch) < MAX_BATCH:
            self._batch = []
            self._sending.add(task := asyncio.create_task(self._send(self._batch)))
            task.add_done_callback(self._sending.discard)
        addition = _Addition(name, amount, int(window * 1000), asyncio.Future())
        self._batch.append(addition)
        if isinstance(outcome := await addition.outcome, Refusal):
            raise Refusal(outcome.reason, outcome.detail, retry_after=outcome.retry_after)
        return outcome

    async def aclose(self) -> None:
        for task in self._sending:
            task.cancel()
        await asyncio.gather(*self._sending, return_exceptions=True)
        await self._client.aclose()

    async def _send(self, batch: list[_Addition]) -> None:
        if self._batch is batch:
            self._batch = []
        arguments = [number for each in batch for number in (each.amount, each.milliseconds)]
        command = self._add([each.name for each in batch], arguments)
        outcomes: list[Count | Refusal]
        try:
            counts = await answer_to(command, _shape(len(batch)))
            outcomes = [Count(total, milliseconds / 1000) for total, milliseconds in counts]
        except Refusal as refusal:
            outcomes = [refusal] * len(batch)
        for addition, outcome in zip(batch, outcomes, strict=True):
            if not addition.outcome.done():  # Its client may have left.
                addition.outcome.set_result(outcome)


@functools.cache
def _shape(size: int) -> object:
    return Annotated[list[tuple[int, int]], msgspec.Meta(min_length=size, max_length=size)]
