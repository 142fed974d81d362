import subprocess
import sys

import trio

import tracer
from support import TESTS
from tracer import records as r
from tracer.sinks.file import SOURCE_DELAY_SECONDS, gather


def test_kill_9_at_200_moments_keeps_every_finished_frame_and_the_job(tmp_path):
    done = subprocess.run(
        [sys.executable, TESTS / "cli/kill_often.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    kills, with_records = map(int, done.stdout.split())
    assert kills == 200
    assert with_records > 20


async def test_no_record_waits_a_quarter_second_to_be_written(autojump_clock):
    ages = []

    async def source(feed):
        for pause in [0.01] * 50 + [3, 0.2, 0.1, 3]:
            await feed.send([r.Unknown(time_ns=int(trio.current_time() * 1e9), text="x")])
            await trio.sleep(pause)

    async def sink(batches):
        async for due in gather(batches):
            ages.extend(trio.current_time() - x.time_ns / 1e9 for batch in due for x in batch)

    async with tracer.open_trace(sources=[source], sinks=[sink]) as trace:
        await trace.wait()
    assert len(ages) == 54
    assert 0.1 < max(ages) < 0.2


async def test_a_steady_flow_needs_no_wake_up_of_its_own_to_be_written(autojump_clock):
    sent_at, written_at = [], []

    async def source(feed):
        for _ in range(20):
            await trio.sleep(SOURCE_DELAY_SECONDS)
            sent_at.append(trio.current_time())
            await feed.send([r.Unknown(time_ns=0, text="x")])

    async def sink(batches):
        async for due in gather(batches):
            if any(due):
                written_at.append(trio.current_time())

    async with tracer.open_trace(sources=[source], sinks=[sink]) as trace:
        await trace.wait()
    assert written_at == sent_at[1::2]
