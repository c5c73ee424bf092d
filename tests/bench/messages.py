"""The requests and answers that every contender carries, byte for byte the same."""

import json

PUBLIC_URL = "https://mcp.example.test"
ROUTE = "bench"
PATH = f"/{ROUTE}/mcp"
AUDIENCE = PUBLIC_URL + PATH
REVISION = "2026-07-28"
SESSION = "Mcp-Session-Id"
TOOL = "search"
TEXT = "A line of the result. " * 42


def _encode(**members):
    return json.dumps({"jsonrpc": "2.0", **members}, separators=(",", ":")).encode()


def call(tool=TOOL, arguments=None):
    meta = {
        "io.modelcontextprotocol/protocolVersion": REVISION,
        "io.modelcontextprotocol/clientInfo": {"name": "bench", "version": "1.0.0"},
        "io.modelcontextprotocol/clientCapabilities": {},
    }
    arguments = arguments or {"query": "quarterly report", "limit": 10}
    params = {"name": tool, "arguments": arguments, "_meta": meta}
    return _encode(id=1, method="tools/call", params=params)


def call_headers(token, tool=TOOL):
    return {
        "Authorization": f"Bearer {token}",
        "Content-Type": "application/json",
        "Accept": "application/json, text/event-stream",
        "MCP-Protocol-Version": REVISION,
        "Mcp-Method": "tools/call",
        "Mcp-Name": tool,
    }


def answer(text=TEXT, **members):
    content = [{"type": "text", "text": text}]
    return _encode(id=1, result={"resultType": "complete", "content": content, **members})


def progress(message):
    params = {"progressToken": 1, "progress": 1, "message": message}
    return _encode(method="notifications/progress", params=params)


def event(message):
    return b"event: message\ndata: " + message + b"\n\n"


def filler(shape, size):
    """About `size` bytes of JSON: one long `string`, many small `objects`, or `numbers`."""
    if shape == "string":
        return {"data": "x" * size}
    if shape == "numbers":  # The most values that fit, and so the slowest to scan.
        return {"data": [0] * (size // 2)}
    row = {"id": 12345, "name": "a row", "done": True}
    return {"data": [row] * (size // (len(json.dumps(row, separators=(",", ":"))) + 1))}


def wire(port, headers, body=b"", method="POST", path=PATH):
    """A whole HTTP request, so that sending it costs the client nothing but the write."""
    fields = {"Host": f"127.0.0.1:{port}", **headers, "Content-Length": len(body)}
    head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    return f"{method} {path} HTTP/1.1\r\n{head}\r\n".encode() + body


CALL = call()
ANSWER = answer()
