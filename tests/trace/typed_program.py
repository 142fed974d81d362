"""What a type checker makes of the library. `nox -s lint` has mypy check this; nobody runs it.

Strict mypy also rejects a `type: ignore` that is not needed, so each one asserts that error.
"""

from typing import assert_type

import tracer
from tracer.records import Migration, PageFault, QueueEvict, Record, Stall


async def under_trio(trace: tracer.Trace) -> None:
    assert_type(await anext(trace.subscribe(Stall, Migration, pid=1)), Stall | Migration)
    assert_type(await anext(trace.subscribe(Stall)), Stall)
    assert_type(await anext(trace.subscribe()), Record)
    trace.subscribe(Stall, pids=1)  # type: ignore[call-overload]


async def under_asyncio(trace: tracer.aio.Trace) -> None:
    assert_type(await anext(trace.subscribe(Stall, Migration)), Stall | Migration)


def in_plain_code(trace: tracer.sync.Trace) -> None:
    assert_type(next(trace.subscribe(Stall, Migration, PageFault)), Stall | Migration | PageFault)


def from_a_file(recording: tracer.Recording) -> None:
    assert_type(next(recording.records(Stall, Migration)), Stall | Migration)


def misspellings(evict: QueueEvict, move: Migration, stall: Stall) -> None:
    print(evict.trigger == "userptr", stall.triggers[0] == "ttm", stall.outcome == "complete")
    print(evict.trigger == "usrptr")  # type: ignore[comparison-overlap]
    print(move.trigger == "prefetched")  # type: ignore[comparison-overlap]
    print(stall.triggers[0] == "tmm")  # type: ignore[comparison-overlap]
    print(stall.outcome == "completed")  # type: ignore[comparison-overlap]
