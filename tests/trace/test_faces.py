"""The asyncio and plain `with` faces, and cancellation under all three."""

import asyncio
import subprocess
import sys
import time

import pytest

import tracer
from support import TESTS, standin
from tracer import records as r
from tracer.testing import SimulatedGpu

STALLS = [(1001, 1_200_000_000), (1002, 1_200_000_000)]


def test_plain_with(tmp_path):
    sinks = [tracer.sinks.File(tmp_path / "a.msgpack")]
    with (
        tracer.sync.open_trace(sources=[SimulatedGpu(paced=False)], sinks=sinks) as trace,
        trace.subscribe(r.Stall) as stalls,
    ):
        assert [(stall.gpu_id, stall.duration_ns) for stall in stalls] == STALLS
        assert stalls.header is trace.header
        trace.wait()
    with tracer.read(tmp_path / "a.msgpack") as recording:
        assert len(list(recording.records(r.Migration))) == 80


def test_asyncio_loses_nothing_to_a_blocked_loop_or_a_timeout():
    async def main():
        async with (
            tracer.aio.open_trace(sources=[SimulatedGpu()]) as trace,
            trace.subscribe(r.Stall) as stalls,
        ):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(stalls), 0)
            time.sleep(0.2)
            return [(stall.gpu_id, stall.duration_ns) async for stall in stalls]

    assert asyncio.run(main()) == STALLS


def test_errors_arrive_as_themselves(tmp_path):
    async def main():
        async with tracer.aio.open_trace(sources=[tracer.sources.Replay(tmp_path / "none")]):
            pytest.fail("the block ran")

    async def failing(batches):
        raise KeyError("the sink's")

    with pytest.raises(tracer.InputError, match="No such file"):
        asyncio.run(main())
    with pytest.raises(KeyError, match="the sink's"), tracer.sync.open_trace(sinks=[failing]):
        pass
    with pytest.raises(KeyError, match="the block's"), tracer.sync.open_trace(sinks=[failing]):
        raise KeyError("the block's")


def test_an_exception_in_the_block_ends_the_command():
    with pytest.raises(KeyError), tracer.sync.open_trace(command=["sleep", "600"]) as trace:
        raise KeyError
    assert trace.exit_status == 143


@pytest.mark.parametrize("face", ["trio", "asyncio", "sync"])
def test_cancelling_at_every_step_leaks_nothing(face, tmp_path, standin_library):
    driver = standin.StandIn(tmp_path / "driver", standin_library, gpus=1)
    command = [sys.executable, "-Werror", TESTS / "trace/cancel_everywhere.py", face]
    done = subprocess.run(command, cwd=tmp_path, env=driver.env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert int(done.stdout) > 40
