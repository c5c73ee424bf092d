"""Peers start when a test first asks for them and serve the rest of the session."""

import functools
from contextlib import ExitStack

import pytest

from tests.peers.clients import Driver
from tests.peers.gates import ExchangingGate
from tests.peers.issuer import Issuer
from tests.peers.upstreams import UPSTREAMS, Upstream


def started_on_demand(kind, tmp_path_factory):
    with ExitStack() as running:

        @functools.cache
        def start(name, **options):
            return running.enter_context(kind(name, tmp_path_factory.mktemp(name), **options))

        yield start


@pytest.fixture(scope="session")
def issuer(tmp_path_factory):
    with Issuer(tmp_path_factory.mktemp("issuer")) as process:
        yield process


@pytest.fixture(scope="session")
def upstreams(tmp_path_factory):
    """`upstreams("everything")`, or `upstreams("python-1", transport="sse")`."""
    yield from started_on_demand(Upstream, tmp_path_factory)


@pytest.fixture(scope="session")
def drivers(tmp_path_factory):
    """`drivers("typescript-2").connect(url)`."""
    yield from started_on_demand(Driver, tmp_path_factory)


@pytest.fixture(scope="module")
def gate(tmp_path_factory, issuer, upstreams):
    """A route to each upstream. Its port is its own, and so are its resources at the issuer."""
    folder = tmp_path_factory.mktemp("gate")
    with ExchangingGate(folder, issuer.with_secret, map(upstreams, UPSTREAMS)) as process:
        yield process
    assert "Traceback" not in process.stderr
