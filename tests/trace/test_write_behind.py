"""A write that nobody waits for is still in order, finished at the end, and heard if it fails."""

import io
import threading

import pytest
import trio

from tracer.trace.blocking import Blocking
from tracer.trace.write_behind import write_behind


async def test_writes_keep_their_order_and_the_block_waits_for_the_last():
    written = []
    async with Blocking(io.BytesIO) as file:
        async with write_behind(file) as writer:
            for number in range(2000):
                await writer.start(lambda _, number=number: written.append(number))
        assert written == list(range(2000))


async def test_only_one_write_is_ever_behind():
    release, written = threading.Event(), []
    async with Blocking(io.BytesIO) as file, write_behind(file) as writer:
        await writer.start(lambda _: release.wait(60))
        with trio.move_on_after(0.05) as patience:
            await writer.start(written.append)
        release.set()
    assert (patience.cancelled_caught, written) == (True, [])


def fail(_):
    raise OSError("the disk is full")


@pytest.mark.parametrize("then", ["sleep", "write", "leave"])
async def test_a_failure_is_raised_whatever_comes_next(then):
    written = []
    with pytest.raises(OSError, match="the disk is full"), trio.fail_after(60):
        async with Blocking(io.BytesIO) as file, write_behind(file) as writer:
            await writer.start(fail)
            if then == "sleep":
                await trio.sleep_forever()
            elif then == "write":
                await writer.start(written.append)
    assert written == []
