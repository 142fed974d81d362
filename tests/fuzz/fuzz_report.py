"""A --fail-if condition, and every view of whatever a text log holds."""

import contextlib
import json

from tracer import InputError
from tracer.analysis import analyse
from tracer.analysis.report.figures import parse_condition
from tracer.kfd.pairing import Pairers
from tracer.recording.parser import Parser
from tracer.views.report import screen


def seeds() -> list[bytes]:
    trips = b"".join(
        b"5 %d000 -7 @100(200) 0->d2 0:0 1\n6 %d100 -7 @100(200) 0->d2 1 0\n"
        b"5 %d200 -7 @100(1) d2->0 0:0 2\n6 %d300 -7 @100(1) d2->0 2 0\n" % ((n,) * 4)
        for n in range(1, 10)
    )
    stalls = b"9 1 -7 d2 1\na 2 -7 d2 R\na 9000000000 -7 d2 0\n9 9000000001 -7 d2 2\nd 7 x\n"
    rest = b"7 5 -7 @100(d2) R\n8 9 -7 @100(d2) M\n1 7:x\n3 1 job hang\n2 1:1\ne 9 -7 3\n"
    return [b"stalled>1.5ms", b"bytes_to_gpu < 2GiB", b"stalled>5%", trips, stalls + rest]


def check(data: bytes) -> None:
    with contextlib.suppress(ValueError):
        parse_condition(data.decode("utf-8", "replace"))
    parser, pairers = Parser("log"), Pairers()
    try:
        batches = [*parser.feed(data), *parser.finish()]
    except InputError:
        return
    report = analyse(paired for batch in batches for paired in pairers.feed(batch))
    json.dumps(report.to_dict(), allow_nan=False)
    assert all(line.text.isprintable() for line in screen.full(report, width=80))
    for process in report.processes:
        assert 0 <= (process.longest_stall_ns or 0) <= process.stalled_ns <= process.observed_ns
