"""Two gate processes and Redis behind deploy/nginx/replicas.conf, used by the official clients."""

import asyncio
import contextlib
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import aiohttp
import httpx2
import pytest

from tests.authserver.actors import BEHIND_PROXY, PASSWORD, fetch, users
from tests.deploy.ingresses import Nginx
from tests.peers.browser import Browser
from tests.peers.clients import CLIENTS, Driver
from tests.peers.scenarios import LONG_OPERATION
from tests.peers.upstreams import Upstream
from tests.store.redis_server import RedisServer
from tests.support.gate import eventually, tool_call
from tests.support.processes import GateProcess, free_port, run_command, wait_for
from tests.support.servers import hanging

AT_ONCE = 4


def nginx_before(folder, port, first, second):
    servers = {"gate-1:8080": f"127.0.0.1:{first}", "gate-2:8080": f"127.0.0.1:{second}"}
    return Nginx(folder, port, "replicas.conf", servers)


@dataclass
class Site:
    url: str
    gates: list
    upstream: Upstream
    drivers: list


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder, ports = tmp_path_factory.mktemp("replicas"), [free_port(), free_port()]
    nginx = nginx_before(folder / "nginx", free_port(), *ports)
    redis, upstream = RedisServer(folder / "redis"), Upstream("python-2", folder / "upstream")
    config = {
        "public_url": nginx.url,
        "store": redis.url,
        "auth_server": {"users": users()},
        "routes": {"wiki": {"upstream": upstream.endpoint}},
        **BEHIND_PROXY,
    }
    gates = [GateProcess(folder / f"gate-{port}", config, port=port) for port in ports]
    drivers = [Driver(name, folder / name) for name in CLIENTS]
    with contextlib.ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.setattr(httpx2, "Client", partial(httpx2.Client, verify=nginx.tls))  # For Browser.
        for driver in drivers:
            trust = ("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS")
            driver.env |= dict.fromkeys(trust, str(nginx.authority))
        stack.enter_context(redis)
        with ThreadPoolExecutor() as pool:
            list(pool.map(stack.enter_context, [nginx, upstream, *gates, *drivers]))
        yield Site(f"{nginx.url}/wiki/mcp", gates, upstream, drivers)
    assert not any("Traceback" in gate.stderr for gate in gates)


@pytest.fixture(scope="module")
def clients(site):
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(driver.connect(site.url, browser=Browser(password=PASSWORD)))
            for driver in site.drivers
        ]


def calls_served(gate):
    return sum(record["tool"] == "echo" and record["status"] == 200 for record in gate.audit)


def wait_for_more_calls(gate):
    before = calls_served(gate)
    wait_for(lambda: calls_served(gate) >= before + 20)


@contextlib.contextmanager
def no_call_fails(site, clients):
    """Each client keeps a slow call and some quick ones going, and each must run exactly once."""

    def keep_calling(client):
        count = 0
        while not done.is_set():
            slow = client.start(
                "call", name=LONG_OPERATION, arguments={"duration": 0.3, "steps": 1}
            )
            for _ in range(5):
                quick = [
                    client.start("call", name="echo", arguments={"message": "hello"})
                    for _ in range(AT_ONCE)
                ]
                for call in quick:
                    assert client.result(call)["content"][0]["text"] == "Echo: hello"
            assert "completed" in client.result(slow)["content"][0]["text"]
            count += 1 + 5 * AT_ONCE
        assert len(client.seen(event="authorize")) == 1
        return count

    done, began = threading.Event(), time.time()
    with ThreadPoolExecutor(len(clients)) as pool:
        counts = pool.map(keep_calling, clients)
        try:
            yield
        finally:
            done.set()
    methods = [request.message.get("method") for request in site.upstream.received(began)]
    assert sum(counts) == methods.count("tools/call") > 0


def test_one_sign_in_and_one_session_work_on_both_gates(site, clients):
    began = time.time()
    for client in clients:
        before = {gate: calls_served(gate) for gate in site.gates}
        for _ in range(6):
            assert client.call("echo", message="hello") == "Echo: hello"
        for gate, count in before.items():
            wait_for(lambda gate=gate, count=count: calls_served(gate) > count, 5)
        assert len(client.seen(event="authorize")) == 1
    assert any("mcp-session-id" in request.headers for request in site.upstream.received(began))


def test_restarting_one_gate_at_a_time_fails_no_call(site, clients):
    with no_call_fails(site, clients):
        for gate in site.gates:
            wait_for_more_calls(gate)
            gate.child.terminate()
            assert gate.child.wait(25) == 0
            wait_for_more_calls(gate.start())


def test_fifty_reloads_fail_no_call(site, clients):
    def reloads():
        return [gate.stderr.count("reloaded the configuration") for gate in site.gates]

    with no_call_fails(site, clients):
        for count in range(1, 51):
            for gate in site.gates:
                gate.child.send_signal(signal.SIGHUP)
            wait_for(lambda count=count: reloads() == [count, count])


@pytest.mark.parametrize("survivor", [0, 1])
def test_a_revoked_grant_is_refused_by_either_gate(site, survivor):
    def asks_to_sign_in():
        client.start("call", name="echo", arguments={"message": "hello"})
        return client.poll(lambda: visits, 0.5)

    gate, other, visits = site.gates[survivor], site.gates[1 - survivor], []
    with site.drivers[1].connect(site.url, browser=Browser("user-b", PASSWORD)) as client:
        assert client.call("echo", message="hello") == "Echo: hello"
        client.browser = SimpleNamespace(visit=visits.append)
        other.stop()
        arguments = ("grants", "revoke", "-c", other.config_file, "--user", "user-b")
        revoked = run_command(*arguments, cwd=other.folder, env=other.env)
        assert revoked.returncode == 0, revoked.stderr
        wait_for(asks_to_sign_in, 10)
    other.start()
    wait_for(lambda: "token_revoked" in [record["reason"] for record in gate.audit])


def test_connections_that_wait_to_be_accepted_are_served_before_the_gate_ends(site):
    with contextlib.ExitStack() as stack:
        gate = site.gates[0]
        stack.callback(gate.start)
        stack.callback(gate.stop)
        gate.child.send_signal(signal.SIGSTOP)
        waiting = [
            stack.enter_context(socket.create_connection(("127.0.0.1", gate.port), 10))
            for _ in range(100)
        ]
        for connection in waiting:
            connection.sendall(b"GET /healthz HTTP/1.0\r\n\r\n")
        gate.child.send_signal(signal.SIGINT)
        gate.child.send_signal(signal.SIGCONT)
        assert {connection.recv(12) for connection in waiting} == {b"HTTP/1.0 200"}


def test_a_token_in_the_query_reaches_no_log_while_the_gates_are_down(tmp_path):
    with nginx_before(tmp_path, free_port(), free_port(), free_port()) as nginx:
        url = f"{nginx.url}/wiki/mcp?access_token=a-clients-token"
        assert httpx2.post(url, verify=nginx.tls, trust_env=False).status_code == 502
    assert '"/wiki/mcp" 502' in nginx.logs
    assert "a-clients-token" not in nginx.logs


async def test_sigterm_fails_readiness_and_ends_the_gate_despite_an_endless_call(
    tmp_path, issuer, upstream
):
    async def is_unready():
        return (await fetch("GET", f"{gate.url}/readyz")).status == 503

    async def call():
        token = issuer.token(f"{gate.url}/wiki/mcp")
        headers = {"Authorization": f"Bearer {token}"}
        with contextlib.suppress(aiohttp.ClientError):
            await fetch("POST", f"{gate.url}/wiki/mcp", json=tool_call(), headers=headers)

    upstream.handler = hanging
    config = {
        "issuers": {"corp": {"url": issuer.url}},
        "routes": {"wiki": {"upstream": upstream.url}},
    }
    with GateProcess(tmp_path, config) as gate:
        endless = asyncio.create_task(call())
        await eventually(lambda: upstream.seen)
        assert not await is_unready()
        gate.child.terminate()
        async with asyncio.timeout(25):
            await eventually(is_unready)
            assert not endless.done()
            assert await asyncio.to_thread(gate.child.wait, 25) == 0
            await endless
    assert "Traceback" not in gate.stderr
