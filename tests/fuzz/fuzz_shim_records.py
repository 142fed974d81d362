"""Whatever a job writes to its trace buffer becomes valid records, or a loss."""

import struct

import attrs

from support.shim_buffer import JobsSide, entry, message
from tracer.records.batch import Batch
from tracer.runtime import CodeObjects
from tracer.runtime.buffer import ENTRY_BYTES
from tracer.runtime.link import Description


def check(data: bytes) -> None:
    count = data[0] % 8 if data else 0
    entries, log = data[1:][: count * ENTRY_BYTES], data[1 + count * ENTRY_BYTES :]
    with JobsSide(counters=["SQ_WAVES"]) as job:
        for at in range(0, len(entries) - ENTRY_BYTES + 1, ENTRY_BYTES):
            job.put(entries[at : at + ENTRY_BYTES], state=entries[at + ENTRY_BYTES - 1])
        job.log(log)
        records = job.read(last=True)
    assert list(Batch(map(attrs.evolve, records))) == records  # every value fits its field
    description = Description.parse(data)
    assert not any(name.startswith(".") for name in description.variables)
    registry = CodeObjects()
    registry.add(records)
    registry.resolve(job.PID, struct.unpack("Q", data[-8:].ljust(8))[0], time_ns=5)


def seeds() -> list[bytes]:
    entries = b"".join(entry(kind, name=7)[:-1] + bytes([2 + kind % 2]) for kind in range(3))
    log = [
        message(1, text=b"a notice"),
        message(2, 7, text=b"hipMalloc"),
        message(3, 1, 1, 4660, 4096, 8192, text=b"file:///a"),
        message(5, 2, 1, 70000, 4160, 8192, 44, text=b"scale(float*)"),
        message(6, *range(11)),
        message(7, 3, 2),
        message(8, 4, 8, 1, text=b"step"),
        message(8, 5, 8, 2, text=b"never ended"),
        message(9, 6, 1),
        message(10, 7, 8, 4096, 64, 1, 4660, 0x401000, 0x402000),
        message(11, 8, 8, 4096, 0x401010),
        message(12, 9, 0x401000, 8192, 4096, text=b"ab12 /bin/app"),
        message(4, 9, 1),
    ]
    return [b"\3" + entries + b"".join(log), *(b"\0" + one for one in log)]
