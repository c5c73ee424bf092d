"""A listening stream ends with its token, and real clients refresh and carry on."""

import time

import jwt
import pytest

from tests.peers.clients import CLIENTS
from tests.peers.gates import exchanges_behind
from tests.peers.scenarios import expect_update, subscribe

LIFETIME = 3
# The gate turns a time of day into a timer, and event loops round those.
CLOCK_ERROR = 0.05


def expiry_of_the_clients_token(request, issuer):
    (exchange,) = issuer.grants(access_token=request.token)
    return jwt.decode(exchange["subject_token"], options={"verify_signature": False})["exp"]


def assert_refreshed_without_the_user(client, request, issuer, gate, upstream):
    (exchange,) = exchanges_behind([request], issuer, gate, upstream)
    assert issuer.grants(access_token=exchange["subject_token"], grant_type="refresh_token")
    assert len(client.seen(event="authorize")) == 1


@pytest.mark.parametrize("name", CLIENTS)
def test_a_get_stream_ends_with_its_token_and_reopens_in_the_same_session(
    name, drivers, upstreams, issuer, gate
):
    # server-everything sends nothing more on a GET stream resumed with Last-Event-ID, gate or not.
    driver, upstream = drivers(name), upstreams("python-1")
    url, began = gate.resource(upstream), time.time()

    def streams():
        return [request for request in upstream.received(began) if request.method == "GET"]

    issuer.configure(url, lifetime=LIFETIME)
    with driver.connect(url) as client:
        assert client.poll(streams, 10)
        issuer.configure(url)
        subscribe(client)
        expect_update(client)
        assert client.poll(lambda: len(streams()) > 1, LIFETIME + 10), "the stream never reopened"
        # The subscription lives in the upstream's session, and was made only once.
        expect_update(client)

    first, second = streams()
    assert second.time > expiry_of_the_clients_token(first, issuer) - CLOCK_ERROR
    assert second.headers["mcp-session-id"] == first.headers["mcp-session-id"]
    assert_refreshed_without_the_user(client, second, issuer, gate, upstream)


@pytest.mark.parametrize("name", ["python-2", "typescript-2"])
def test_a_listen_stream_ends_with_its_token_and_no_result_so_the_client_listens_again(
    name, drivers, upstreams, issuer, gate
):
    driver, upstream = drivers(name), upstreams("python-2")
    url, began = gate.resource(upstream), time.time()

    issuer.configure(url, lifetime=LIFETIME)
    with driver.connect(url) as client:
        listening = subscribe(client)
        issuer.configure(url)
        assert client.result(listening) == "lost"
        ended = time.time()
        subscribe(client)
        expect_update(client)

    first, second = (
        request
        for request in upstream.received(began)
        if request.message.get("method") == "subscriptions/listen"
    )
    assert -CLOCK_ERROR < ended - expiry_of_the_clients_token(first, issuer) < 2
    assert_refreshed_without_the_user(client, second, issuer, gate, upstream)
