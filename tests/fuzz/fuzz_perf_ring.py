"""Any bytes in a ring, under any layout and tracepoint format, decode or end in a `Lost`."""

import struct

from support import perf
from tracer.perf import syscall
from tracer.perf.decoder import BASE, Decoder, Layout
from tracer.perf.tasks import Names
from tracer.perf.tracepoints import Format
from tracer.records.batch import Batch

OPTIONS = (syscall.ADDR, syscall.PERIOD, syscall.CALLCHAIN, syscall.RAW)
SEPARATOR = b"\0format\0"


def check(data: bytes) -> None:
    choice, (ring, _, text) = sum(data[:1]), data[1:].partition(SEPARATOR)
    sample_type = BASE | sum(bit for place, bit in enumerate(OPTIONS) if choice >> place & 1)
    layout = Layout(
        ["event"],
        0,
        sample_type,
        zero_is_address=bool(choice & 16),
        format=Format(text.decode("latin-1")) if sample_type & syscall.RAW else None,
    )
    found = Decoder(layout, 0).decode(ring, 1, 10**12 if choice & 32 else 0)
    others = list(Batch(Names().follow([*found.others, *found.forks])))
    samples = found.samples.records() if found.samples else []
    if found.samples:
        assert all(
            len(found.samples.values(name)) == len(samples) for name in found.samples.columns
        )
    assert 32 * len(samples) + 8 * (len(others) - 1) <= len(ring)


def seeds() -> list[bytes]:
    others = [
        perf.ring_other(2, struct.pack("=QQ", 1, 20), 5),
        perf.ring_other(3, struct.pack("=ii", 7, 8) + b"job\0", 6, misc=1 << 13),
        perf.ring_other(5, bytes(24), 7),
        perf.ring_other(7, struct.pack("=iiiiQ", 9, 7, 9, 8, 4), 8),
        perf.ring_mapping(b"/lib/libc.so.6", 9, build_id=b"\xab" * 20),
    ]
    raw = struct.pack("=I", len(perf.TRACEPOINT_RAW)) + perf.TRACEPOINT_RAW
    tracepoint = perf.ring_sample(1, 2, 3, 4, 1, 2, 2**64 - 128, 5, rest=raw)
    return [
        *(b"\x31" + perf.ring_sample(1, 2, 3, 4, 5) * 3 + other for other in others),
        b"\x00" + perf.ring_sample(1, 2, 3, 4) * 70,
        b"\x0e" + tracepoint + SEPARATOR + perf.TRACEPOINT_FORMAT.encode(),
    ]
