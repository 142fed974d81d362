"""Kills the tracer at 200 seeded moments, plain and compressed, while a job runs under it.

Each tracer is a fork of this process, which has imported everything, so that 200 take seconds.
"""

import os
import random
import signal
import sys
import time

import tracer
from tracer import cli, records, sources
from tracer.cli import record, tracing  # noqa: F401
from tracer.clock import now_ns

AT_ONCE = 4
PACE_NS = 2_000_000


async def ticking(feed, *, task_status):
    import trio

    task_status.started()
    await feed.wait_running()
    for number in range(10**9):
        feed.send_nowait([records.Unknown(time_ns=now_ns(), text=str(number))] * 300)
        await trio.sleep(PACE_NS / 1e9)


def start(number):
    """The job says that it has started, waits for a line, and says that it has finished."""
    path = f"{number}.msgpack{'.zst' * (number % 2)}"
    (job_in, to_job), (from_job, job_out) = os.pipe(), os.pipe()
    if not (pid := os.fork()):
        os.dup2(job_in, 0)
        os.dup2(job_out, 1)
        sources.Kfd = lambda **_: ticking
        sys.argv[1:] = [
            "record",
            "-o",
            path,
            "--",
            "sh",
            "-c",
            "echo started; read x; echo finished",
        ]
        cli.main()
    os.close(job_in)
    os.close(job_out)
    return pid, path, open(to_job, "w"), open(from_job)


def check(path):
    """Returns how many records there are, which must be every one up to some point."""
    if not os.path.getsize(path):
        return 0
    with tracer.read(path) as recording:
        tables = [batch.tables.get(records.Unknown) for batch in recording.batches()]
        texts = [text for table in tables if table for text in table.values("text")]
        assert [("cut short" in problem) for problem in recording.problems] == [True]
    assert texts == [str(n // 300) for n in range(len(texts))]
    return len(texts)


moments, kept = random.Random(1), []
for first in range(0, 200, AT_ONCE):
    running = [start(number) for number in range(first, first + AT_ONCE)]
    for *_, from_job in running:
        assert from_job.readline() == "started\n"
    for pid, *_ in running:
        time.sleep(moments.uniform(0, 0.12))
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    for _, path, to_job, from_job in running:
        with to_job, from_job:
            print(file=to_job, flush=True)
            assert from_job.read() == "finished\n"
        kept.append(check(path))
        os.unlink(path)
print(len(kept), sum(map(bool, kept)))
