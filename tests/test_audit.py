"""One JSON line for each request."""

import json
import os
from datetime import datetime

from mcp_gate.telemetry import output
from mcp_gate.telemetry.audit import AuditLog, Trail
from tests.support.gate import eventually, rpc, tool_call


async def test_record_says_who_did_what_and_holds_no_arguments(gate):
    await gate.get("/healthz")
    await gate.send(gate.token(), tool_call("search", query="private words"))
    (record,) = await gate.audit()
    assert datetime.fromisoformat(record.pop("time")).tzinfo
    assert record.pop("duration_ms") > 0
    assert record == {
        "address": "127.0.0.1",
        "http_method": "POST",
        "route": "wiki",
        "issuer": "corp",
        "subject": "user-a",
        "client": "app",
        "method": "tools/call",
        "tool": "search",
        "decision": "allow",
        "reason": "ok",
        "status": 200,
    }


async def test_refusal_has_the_detail_that_an_operator_needs_and_the_client_does_not_get(gate):
    reply = await gate.send(gate.token(aud="https://other.example/mcp"))
    (record,) = await gate.audit()
    assert (record["decision"], record["reason"]) == ("deny", "token_audience")
    expected = f"aud is https://other.example/mcp, this route expects {gate.resource()}"
    assert record["detail"] == expected
    assert reply.json["error"]["message"] == "The access token was not issued for this server."


async def test_every_member_of_a_batch_is_recorded(gate):
    await gate.send(gate.token(), [tool_call("a"), rpc("resources/read", uri="file:///b")])
    assert (await gate.audit())[0]["batch"] == [
        {"method": "tools/call", "tool": "a"},
        {"method": "resources/read", "resource": "file:///b"},
    ]


async def test_a_clients_text_stays_inside_its_record(start_gate):
    gate = await start_gate(audit={"arguments": True})
    name = 'a"\n{"decision":"allow"}\x1b[2J'
    await gate.send(gate.token(sub=name), json.dumps(tool_call(name, a=[name]), indent=2).encode())
    (record,) = await gate.audit()
    assert (record["subject"], record["tool"], record["arguments"]) == (name, name, {"a": [name]})


async def test_record_that_cannot_be_made_costs_no_other(tmp_path):
    with (file := tmp_path / "audit").open("wb") as output_file:
        audit = AuditLog(output_file.fileno())
        for address in ("first", "\ud800", "last"):
            audit.write(Trail(address, "POST"))
        audit.close()
    assert [json.loads(line)["address"] for line in file.read_text().splitlines()] == [
        "first",
        "last",
    ]
    assert audit.lost == 1


async def test_blocked_output_stalls_nothing_and_losses_are_counted(monkeypatch, caplog):
    monkeypatch.setattr(output, "MAX_BACKLOG", 1000)
    reading, writing = os.pipe()
    audit = AuditLog(writing)
    written = 0

    def loses_records():
        nonlocal written
        for _ in range(1000):
            audit.write(Trail(None, "POST"))
        written += 1000
        return "audit records were lost" in caplog.text

    await eventually(loses_records)
    os.close(reading)
    audit.close()
    os.close(writing)
    lost = sum(record.args[0] for record in caplog.records if "were lost" in record.msg)
    assert written - 1000 < lost <= written
