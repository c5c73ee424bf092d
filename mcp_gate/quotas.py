"""How much one user may take: requests over time, and requests open at once."""

from mcp_gate.config.fields import Rate
from mcp_gate.config.operations import LimitsConfig
from mcp_gate.errors import Reason, Refusal
from mcp_gate.model import Caller, Message, UserKey
from mcp_gate.policy.policy import Decision
from mcp_gate.store.counters import Counters


class RateLimits:
    def __init__(self, route: str, rate: Rate | None, counters: Counters) -> None:
        self._route = route
        self._rate = rate
        self._counters = counters

    async def charge(self, caller: Caller, message: Message, decision: Decision) -> None:
        """Each member of a batch counts. A call that its rule turns away is free for the route."""
        charges: dict[tuple[str, Rate], int] = {}
        for rule in decision.rules:
            if rule.rate:
                charges[rule.label, rule.rate] = charges.get((rule.label, rule.rate), 0) + 1
        # Answering the server's own question is part of a call that was charged already.
        requests = [call for call in message.calls if call.method is not None]
        if self._rate and (requests or not message.calls):
            charges["the route", self._rate] = len(requests) or 1
        for (label, rate), amount in charges.items():
            key = repr((self._route, label, rate.seconds, *caller.user))
            count = await self._counters.add(key, amount, rate.seconds)
            if count.total > rate.requests:
                detail = f"{label}: more than {rate.requests} in {rate.seconds} s"
                raise Refusal(Reason.rate_limited, detail, retry_after=count.seconds_left)


class Held:
    """How much of one thing each user holds, and all of them together."""

    def __init__(self, kind: str) -> None:
        self.total = 0
        self._kind = kind
        self._by_user: dict[UserKey, int] = {}

    def take(self, user: UserKey, amount: int, per_user: int, overall: int) -> None:
        held = self._by_user.get(user, 0) + amount
        if held > per_user:
            raise Refusal(Reason.too_many_open, f"limits.{self._kind}_per_user is {per_user}")
        if self.total + amount > overall:
            raise Refusal(Reason.at_capacity, f"limits.{self._kind} is {overall}")
        self._by_user[user] = held
        self.total += amount

    def give_back(self, user: UserKey, amount: int) -> None:
        self.total -= amount
        if held := self._by_user.pop(user) - amount:
            self._by_user[user] = held


class Occupancy:
    """What the requests in flight hold."""

    def __init__(self) -> None:
        self.calls, self.streams, self.bodies = Held("calls"), Held("streams"), Held("bodies")


class Seat:
    """One request's part of it, from authentication until `leave`."""

    __slots__ = ("_bytes", "_kind", "_limits", "_occupancy", "_user")

    def __init__(self, occupancy: Occupancy, limits: LimitsConfig, caller: Caller) -> None:
        self._occupancy, self._limits, self._bytes = occupancy, limits, 0
        self._user, self._kind = caller.user, occupancy.calls
        self._kind.take(self._user, 1, limits.calls_per_user, limits.calls)

    @property
    def has_waited(self) -> bool:
        return self._bytes > 0

    def hold(self, size: int) -> None:
        limits = self._limits
        self._occupancy.bodies.take(self._user, size, limits.bodies_per_user, limits.bodies)
        self._bytes += size

    def become_stream(self) -> None:
        limits, streams = self._limits, self._occupancy.streams
        streams.take(self._user, 1, limits.streams_per_user, limits.streams)
        self._kind.give_back(self._user, 1)
        self._kind = streams

    def leave(self) -> None:
        self._kind.give_back(self._user, 1)
        if self._bytes:
            self._occupancy.bodies.give_back(self._user, self._bytes)
