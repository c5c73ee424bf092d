"""The built-in authorization server with real clients, a real provider and a real browser."""

import asyncio
import re
import subprocess
import sys
import time
from contextlib import ExitStack

import httpx2
import pytest
from mcp import Client
from mcp.client.oauth import BrowserAuth
from playwright.sync_api import expect, sync_playwright

from tests.authserver.actors import PASSWORD, users
from tests.authserver.publisher import Publisher
from tests.peers.browser import Browser
from tests.peers.clients import CLIENTS, ClientError
from tests.peers.conformance import ALPHA, Report
from tests.peers.issuer import Issuer
from tests.peers.runtimes import ENVIRONMENT, NODE_MODULES, node
from tests.support.gate import Gate
from tests.support.processes import GateProcess, Process, free_port, run_command, wait_for
from tests.support.programs import need

LIFETIME = 2


def routes(upstreams):
    wiki = {"upstream": upstreams("python-2").endpoint, "scopes": ["read"]}
    return {"wiki": wiki, "guarded": wiki | {"tools": {"echo": {"scopes": ["write"]}}}}


@pytest.fixture(scope="module")
def gate(tmp_path_factory, upstreams):
    suite = {"redirect_uris": ["http://127.0.0.1/callback"]}
    config = {
        "routes": routes(upstreams),
        "auth_server": {"users": users(), "clients": {"suite": suite}},
    }
    with GateProcess(tmp_path_factory.mktemp("gate"), config) as process:
        yield process
    assert "Traceback" not in process.stderr


def test_clients_register_sign_in_and_refresh_without_the_user(tmp_path, drivers, upstreams):
    server = {"users": users(), "access_token_lifetime": LIFETIME}
    with (
        GateProcess(tmp_path, {"routes": routes(upstreams), "auth_server": server}) as gate,
        ExitStack() as stack,
    ):
        url = f"{gate.url}/wiki/mcp"
        clients = [
            stack.enter_context(drivers(name).connect(url, browser=Browser(password=PASSWORD)))
            for name in CLIENTS
        ]
        time.sleep(LIFETIME + 1)  # Every first token is over now.
        for client in clients:
            assert client.call("echo", message="hello") == "Echo: hello"
            assert len(client.seen(event="authorize")) == 1, client.driver.name


# On a 403, TypeScript 1.x refreshes the token that it has and never asks the user again.
@pytest.mark.parametrize("name", ["python-1", "python-2", "typescript-2"])
def test_a_client_steps_up(gate, drivers, name):
    url = f"{gate.url}/guarded/mcp"
    with drivers(name).connect(url, browser=Browser(password=PASSWORD)) as client:
        assert client.call("echo", message="hello") == "Echo: hello"
        assert len(client.seen(event="authorize")) == 2


async def test_a_client_signs_in_by_its_metadata_document(tmp_path, upstreams):
    async def open_url(url):
        visits.append(asyncio.create_task(asyncio.to_thread(Browser(password=PASSWORD).visit, url)))

    visits = []
    async with Publisher(tmp_path) as site:
        site.publish(redirect_uris=["http://127.0.0.1/cimd/callback"])
        server = {
            "users": users(),
            "dynamic_registration": False,
            "metadata_documents": site.reachable,
        }
        gate = await Gate(tmp_path, {"routes": routes(upstreams), "auth_server": server}).start()
        try:
            auth = BrowserAuth("python-2", open_url=open_url, client_metadata_url=site.id)
            async with asyncio.timeout(30), Client(gate.resource(), auth=auth) as client:
                result = await client.call_tool("echo", {"message": "hello"})
            await asyncio.gather(*visits)
        finally:
            await gate.stop()
    assert result.content[0].text == "Echo: hello"
    assert {record["client"] for record in await gate.audit() if record["tool"]} == {site.id}


def test_the_conformance_suite_passes(gate, tmp_path):
    command = node(NODE_MODULES / ALPHA / "dist" / "index.js", "authorization", "--url", gate.url)
    command += ["--client-id", "suite", "--port", str(free_port())]
    command += ["--resource", f"{gate.url}/wiki/mcp", "--output-dir", tmp_path]
    with subprocess.Popen(command, env={}, stdout=subprocess.PIPE, text=True) as suite:
        try:
            url = next(line for line in suite.stdout if line.startswith(f"{gate.url}/authorize"))
            Browser(password=PASSWORD).visit(url.strip())
            output = suite.communicate(timeout=30)[0]
        finally:
            suite.kill()
    statuses = {check["id"]: check["status"] for _, check in Report(tmp_path).checks}
    assert {"authorization-server-metadata", "authorization-code-grant"} <= statuses.keys(), output
    assert set(statuses.values()) == {"SUCCESS"}, statuses


def test_the_demo_serves_every_client_with_what_it_prints(tmp_path, drivers):
    port = free_port()
    command = [sys.executable, "-m", "mcp_gate", "demo", "--listen", port]
    with Process(command, tmp_path, port, ENVIRONMENT) as demo:
        printed = wait_for(lambda: re.search(r"URL +(\S+)\s+Password +(\S+)", demo.stderr))
        for name in CLIENTS:
            with drivers(name).connect(printed[1], browser=Browser(password=printed[2])) as client:
                assert client.do("list_tools") == ["read_notes", "write_note"]
                client.call("write_note", text=f"from {name}")
                assert f"from {name}" in client.call("read_notes")
        folder = re.search(r"MCP_GATE_STATE_DIR=(\S+) mcp-gate grants list", demo.stderr)[1]
        listed = run_command("grants", "list", cwd=tmp_path, env={"MCP_GATE_STATE_DIR": folder})
        assert listed.stdout.count(" notes ") == len(CLIENTS), listed.stderr
        notebook = re.search(r"-> (\S+)", demo.stderr)[1]
        assert httpx2.post(notebook, json={}, trust_env=False).status_code == 401
    assert demo.child.returncode == 0 and "Traceback" not in demo.stderr


class Chromium:
    """Signs in once, by keyboard and with scripts off. Later requests to do so are left open."""

    def __init__(self, page):
        self.page, self.used = page, False

    def visit(self, url):
        if self.used:
            raise ClientError("it wants the user to sign in again")
        self.used, page = True, self.page
        page.goto(url)
        expect(page.get_by_role("heading")).to_contain_text("python-2")
        expect(page.get_by_role("button", name="Allow")).to_have_css("color", "rgb(255, 255, 255)")
        page.get_by_role("button", name="Allow").press("Enter")
        page.get_by_label("Account").fill("user-a")
        page.get_by_label("Password").fill("any password")
        page.get_by_label("Password").press("Enter")
        page.locator("[value=allow]").click()
        page.wait_for_url(re.compile(r"/callback\?.*iss=http%3A%2F%2Flocalhost"))


def test_chromium_signs_in_at_the_provider_and_revokes(tmp_path, drivers, upstreams):
    # The gate is on localhost and the provider on 127.0.0.1, so that they are different sites.
    port, chromium = free_port(), need("chromium")
    origin, login = f"http://localhost:{port}", {"client_id": "login", "client_secret": "s" * 32}
    registration = login | {
        "redirect_uris": [f"{origin}/callback"],
        "grant_types": ["authorization_code", "refresh_token"],
    }
    provider = Issuer(tmp_path / "provider", clients=[registration])
    config = {
        "public_url": origin,
        "issuers": {"corp": {"url": provider.url, **login}},
        "routes": routes(upstreams),
        "auth_server": {
            "login": "corp",
            "allow": {"groups": ["engineering"]},
            "access_token_lifetime": LIFETIME,
        },
    }
    with (
        provider,
        GateProcess(tmp_path, config, port=port) as gate,
        sync_playwright() as playwright,
    ):
        # Chromium's own background requests go nowhere.
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=chromium, args=[offline])
        page = browser.new_page(java_script_enabled=False)
        with drivers("python-2").connect(f"{origin}/wiki/mcp", browser=Chromium(page)) as client:

            def calls_until_refreshed():
                assert client.call("echo", message="hello") == "Echo: hello"
                return provider.grants(grant_type="refresh_token")

            wait_for(calls_until_refreshed)
            page.goto(f"{origin}/account")
            expect(page.get_by_text("user-a@example.com")).to_be_visible()
            page.get_by_role("button", name="Revoke").click()
            expect(page.get_by_text("No application has access")).to_be_visible()
            revoked_at = len(gate.audit)
            with pytest.raises(ClientError, match="sign in again"):
                client.call("echo", message="hello")
        wait_for(lambda: 401 in [record["status"] for record in gate.audit[revoked_at:]])
