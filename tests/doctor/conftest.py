import contextlib

import pytest

from tests.doctor.stage import Ingress, Stage, ToolServer


@pytest.fixture
async def stage(tmp_path, issuer):
    async with ToolServer() as upstream, Ingress() as ingress, contextlib.AsyncExitStack() as stack:
        yield Stage(tmp_path, stack, issuer, upstream, ingress)
