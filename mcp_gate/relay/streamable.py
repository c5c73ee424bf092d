"""An upstream that speaks streamable HTTP, of any revision."""

from mcp_gate.errors import Reason, Refusal
from mcp_gate.model import Credential
from mcp_gate.protocol.headers import SESSION_ID
from mcp_gate.relay.endpoint import Endpoint
from mcp_gate.relay.headers import answer_headers
from mcp_gate.relay.upstream import Answer, Outbound

MAX_SESSION_ID = 8192


class StreamableHttp:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

    async def send(self, request: Outbound, credential: Credential) -> Answer | None:
        headers = request.headers
        if request.session is not None:
            headers["mcp-session-id"] = request.session
        response = await self._endpoint.request(
            request.method, headers, request.message.body, credential
        )
        if response is None:
            return None
        session = response.headers.get(SESSION_ID) or None
        if session and not (session.isprintable() and len(session) <= MAX_SESSION_ID):
            response.close()
            raise Refusal(
                Reason.upstream_broken, "the upstream's session id is too long or not text"
            )
        return Answer(
            response.status, answer_headers(response.raw_headers), session, response.body()
        )
