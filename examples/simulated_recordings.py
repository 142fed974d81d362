"""Writes simulated recordings, on which to try the guide's walkthroughs without a GPU.

    training.msgpack   eight ranks run 20 steps, and one rank is stopped in one step
    week/              a week of 16 nodes, on which a few jobs lose time

No real machine made these events, and every view says so.
"""

import datetime
import os

import trio

import tracer
from tracer import records

MS, SECOND = 10**6, 10**9
HOUR = 3600 * SECOND
DAY = 24 * HOUR
GPU = tracer.Gpu(gpu_id=1001, architecture="gfx90a", pci_address="0000:0a:00.0", simulated=True)
MONDAY = datetime.datetime(2026, 3, 2, tzinfo=datetime.UTC)


def write(path: str, host: str, events: list[records.Record], length_ns: int) -> None:
    """Write one host's events as a recording, in the order in which they would have arrived."""
    header = tracer.Header(
        trace_id=os.urandom(8).hex(),
        host=host,
        boot_id=f"simulated-{host}",
        start_ns=0,
        start_unix_ns=int(MONDAY.timestamp()) * SECOND,
        target="all",
        gpus=(GPU,),
        simulated=True,
    )
    events.sort(key=lambda event: event.time_ns + getattr(event, "duration_ns", 0))

    async def source(feed: tracer.Feed) -> None:
        await feed.send(tracer.Batch(events, header=header, end=tracer.End(time_ns=length_ns)))

    source.relays = True  # Its batch brings a header, so the trace adds none for this machine.

    async def record() -> None:
        file = tracer.sinks.File(path, force=True)
        async with tracer.open_trace(sources=[source], sinks=[file]) as trace:
            await trace.wait()

    trio.run(record)


def stall(pid: int, start_ns: int, length_ns: int, cause: str, by: str) -> list[records.Record]:
    """Return the events of one stall, with the cause that the probes would have seen."""
    where = {"pid": pid, "gpu_id": GPU.gpu_id}
    return [
        records.QueueEvict(time_ns=start_ns, trigger="userptr", **where),
        records.StallCause(
            time_ns=start_ns,
            pid=pid,
            trigger="userptr",
            cause=cause,
            culprit_pid=90,
            culprit_name=by,
        ),
        records.QueueRestore(time_ns=start_ns + length_ns, **where),
    ]


def training() -> list[records.Record]:
    events = stall(4005, 750 * MS, 1500 * MS, "compaction", "kcompactd0")
    for rank in range(8):
        pid = 4000 + rank
        events.append(records.Process(time_ns=0, pid=pid, name="python", rank=rank, start_ns=0))
        start_ns = 0
        for number in range(20):
            # All ranks wait for the one that is stopped.
            duration_ns = 1600 * MS if number == 7 else 100 * MS
            step = records.Mark(
                time_ns=start_ns,
                pid=pid,
                tid=pid,
                name="step",
                duration_ns=duration_ns,
                outcome="complete",
                values={"number": number},
            )
            events.append(step)
            start_ns += duration_ns
    return events


def week(node: int) -> list[records.Record]:
    """Each day, four nodes share a job. Two of the jobs are stopped once an hour."""
    troubles = {"9012": (40 * SECOND, "reclaim", "kswapd0"), "9031": (9 * SECOND, "ksm", "ksmd")}
    events: list[records.Record] = []
    for day in range(7):
        job, pid, start_ns = f"90{day}{node // 4}", 5000 + day, day * DAY + HOUR
        events.append(
            records.Process(time_ns=start_ns, pid=pid, name="python", job=job, start_ns=start_ns)
        )
        if job in troubles:
            for hour in range(1, 11):
                events += stall(pid, start_ns + hour * HOUR, *troubles[job])
        events.append(records.ProcessExit(time_ns=start_ns + 20 * HOUR, pid=pid))
    return events


if __name__ == "__main__":
    write("training.msgpack", "node00", training(), 3500 * MS)
    os.makedirs("week", exist_ok=True)
    for node in range(16):
        write(f"week/node{node:02}.msgpack", f"node{node:02}", week(node), 7 * DAY)
    print("wrote training.msgpack and week/, which are simulated")
