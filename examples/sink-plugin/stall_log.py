"""`--sink stall-log=FILE` appends a line to FILE for each stall."""

import trio

import tracer
from tracer import records


class StallLog:
    def __init__(self, path: str = "stalls.log") -> None:
        self.path = path

    async def __call__(
        self, batches: tracer.Batches, *, task_status=trio.TASK_STATUS_IGNORED
    ) -> None:
        # Sinks share a thread with the sources, so anything that can block must be awaited.
        async with await trio.open_file(self.path, "a", encoding="utf-8") as file:
            task_status.started()  # a launched command waits for this
            async for batch in batches:
                found = batch.records(records.Stall, records.Lost)
                if lines := [describe(record, batch.header) for record in found]:
                    await file.writelines(lines)
                    await file.flush()


def describe(record: records.Stall | records.Lost, header: tracer.Header) -> str:
    label = "simulated: " if header.simulated else ""
    if isinstance(record, records.Lost):
        return f"{label}records may be missing here\n"
    length = "an unknown time" if record.duration_ns is None else f"{record.duration_ns / 1e6:g} ms"
    return f"{label}pid {record.pid} stalled on GPU {record.gpu_id} for {length}\n"
