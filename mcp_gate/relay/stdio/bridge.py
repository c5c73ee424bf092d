"""The server side of streamable HTTP, of both eras, in front of a pool of processes."""

import asyncio
import contextlib
from collections.abc import Hashable

from msgspec.structs import replace

from mcp_gate.errors import Reason, Refusal
from mcp_gate.model import Caller, Credential
from mcp_gate.protocol.headers import EVENT_STREAM, JSON, media_type
from mcp_gate.relay.stdio import frames
from mcp_gate.relay.stdio.channel import Channel
from mcp_gate.relay.stdio.frames import Frame
from mcp_gate.relay.stdio.pool import Pool
from mcp_gate.relay.stdio.session import Session
from mcp_gate.relay.stdio.stateless import DISCOVER, REVISION, Era, is_stateless
from mcp_gate.relay.stdio.stream import Stream
from mcp_gate.relay.upstream import Answer, Outbound

# A call that is silent for this long becomes an event stream, which keep-alives hold open.
PLAIN_WAIT = 10.0

# The errors that 2026-07-28 gives an HTTP status of their own.
_STATUS_OF: dict[object, int] = {-32601: 404, -32020: 400, -32021: 400, -32022: 400}
_REVISION_HEADER = "mcp-protocol-version"
_CAPABILITIES = ("params", "_meta", "io.modelcontextprotocol/clientCapabilities")


class Bridge:
    def __init__(self, pool: Pool, timeout: float) -> None:
        self._pool = pool
        self._timeout = timeout

    async def send(self, request: Outbound, credential: Credential) -> Answer:
        if request.session is not None:
            return await self._in_session(self._pool.session(request.session), request)
        if request.method != "POST":
            raise Refusal(Reason.method_not_allowed, "the request names no session")
        frame, *others = frames.from_client(request.message)
        if not is_stateless(frame.key(REVISION)):
            if not others and frame.method == "initialize" and frame.is_request:
                return await self._initialize(frame, request)
            if not (frame.key(REVISION) or is_stateless(request.headers.get(_REVISION_HEADER))):
                raise Refusal(Reason.session_required)
        _check_stateless(frame, request)
        return await self._stateless(frame, request)

    async def _initialize(self, frame: Frame, request: Outbound) -> Answer:
        session = await self._pool.new_session(_user(request.caller))
        with contextlib.ExitStack() as unless_accepted:
            # Nobody could ever reach the process of a session whose id was not handed out.
            unless_accepted.callback(session.stop, "its session did not begin")
            stream = session.post([frame], takes_events=False)
            answer = await self._answer(session, stream)
            if not (stream and stream.answer and stream.answer.has("result")):
                return answer
            unless_accepted.pop_all()
            return replace(answer, session=session.id)

    async def _in_session(self, session: Session, request: Outbound) -> Answer:
        if request.method == "DELETE":
            session.end()
            return _answer_of(b"")
        if request.method == "GET":
            return _answer_of(session.listen())
        sent = frames.from_client(request.message)
        await session.room(self._timeout)
        is_batch = request.message.is_batch
        stream = session.post(sent, takes_events=is_batch or _takes_events(request))
        return await self._answer(session, stream, is_batch)

    async def _stateless(self, frame: Frame, request: Outbound) -> Answer:
        channel = await self._pool.stateless(_user(request.caller))
        era = await channel.era() if channel else Era.legacy
        # A 400 with no error of the new era makes a client fall back to `initialize`.
        if channel is None or era is Era.legacy:
            raise Refusal(Reason.session_required)
        # Some legacy servers exit if the first thing they read is anything else.
        if era is Era.unknown and frame.method == DISCOVER and not channel.never_ran:
            raise Refusal(Reason.session_required, "it ended when it was probed")
        await channel.room(self._timeout)
        if frame.method == "initialize":  # A server of both eras might begin a session.
            return _answer_of(frames.unknown_method(frame), 404)
        stream = channel.post(frame, takes_events=_takes_events(request))
        answer = await self._answer(channel, stream)
        if stream and stream.answer and not answer.is_events:
            return replace(answer, status=_status(frame, stream.answer))
        return answer

    async def _answer(
        self, channel: Channel, stream: Stream | None, is_batch: bool = False
    ) -> Answer:
        """Plain JSON if the first thing that the server says is its answer, else events."""
        if stream is None:
            return _answer_of(b"", 202)
        loop = asyncio.get_running_loop()
        stream.deadline = loop.call_later(self._timeout, channel.expire, stream, self._timeout)
        try:
            async with asyncio.timeout(PLAIN_WAIT if stream.takes_events else None):
                await stream.ready()
        except TimeoutError:
            pass
        except BaseException:
            stream.close()
            raise
        if stream.failure and not stream.has_begun:
            raise stream.failure
        if is_batch or (sole := stream.sole_answer()) is None:
            return _answer_of(stream)
        return Answer(200, {"Content-Type": JSON}, None, sole)


def _check_stateless(frame: Frame, request: Outbound) -> None:
    """Streamable HTTP, "Server Validation". The server itself never sees a header."""
    if request.message.is_batch or frame.method is None:
        detail = "without a session, the body is one request or notification"
        raise Refusal(Reason.invalid_message, detail)
    if not frame.is_request:
        return
    # The pipeline has compared the last two with the body, if they are there.
    named = ["mcp-name"] if request.message.calls[0].name else []
    for header in (_REVISION_HEADER, "mcp-method", *named):
        if header not in request.headers:
            raise Refusal(Reason.header_mismatch, f"{header} is missing")
    if frame.key(REVISION) not in (None, request.headers[_REVISION_HEADER]):
        raise Refusal(Reason.header_mismatch, f"{_REVISION_HEADER} is not the one in the body")


def _user(caller: Caller) -> Hashable:
    # With `iss`, because a reload can give an issuer's name to another provider.
    return caller.issuer, str(caller.claims.get("iss")), caller.subject, caller.holder


def _takes_events(request: Outbound) -> bool:
    accepted = map(media_type, request.headers.get("accept", "*/*").split(","))
    return not {EVENT_STREAM, "text/*", "*/*"}.isdisjoint(accepted)


def _status(request: Frame, answer: Frame) -> int:
    code = answer.key(frames.ERROR_CODE)
    if code == -32602 and (request.key(REVISION) is None or request.raw(_CAPABILITIES) is None):
        return 400  # Base protocol, "_meta": a required field is missing.
    return _STATUS_OF.get(code, 200)


def _answer_of(body: bytes | Stream, status: int = 200) -> Answer:
    headers = {}
    if not isinstance(body, bytes):
        headers["Content-Type"] = EVENT_STREAM
        return Answer(status, headers, None, body, lambda: body.failure)
    if body:
        headers["Content-Type"] = JSON
        headers["Content-Length"] = str(len(body))
    return Answer(status, headers, None, body)
