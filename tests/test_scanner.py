"""The thread for large texts."""

import asyncio
import threading
import weakref

from mcp_gate.scanner import apart


class Text:
    pass


async def test_text_of_a_caller_who_has_left_is_not_held_in_the_queue():
    release, text = threading.Event(), Text()
    held = weakref.ref(text)
    first = asyncio.create_task(apart(release.wait, 10))
    queued = asyncio.create_task(apart(id, text))
    await asyncio.sleep(0)
    queued.cancel()
    await asyncio.wait([queued])
    del text, queued
    await asyncio.sleep(0)
    try:
        assert held() is None
    finally:
        release.set()
    assert await first
