"""Any bytes as a recording or a text log: the same with and without C, and however split."""

import gzip
from unittest import mock

from support import TESTS
from support.logs import CAPTURES, parse
from tracer import Batch, InputError
from tracer.export import jsonl
from tracer.kfd import native
from tracer.recording import frames, runs
from tracer.records.header import NO_HEADER
from tracer.views.tail.lines import Formatter, Line


def seeds():
    log = (CAPTURES / "linux-6.12.raw").read_bytes()
    recordings = [path.read_bytes() for path in sorted(TESTS.glob("data/*.msgpack*"))]
    bodies = [frame[9:] for frame in recordings[0].split(frames.MAGIC)[1:]]
    logs = [log, b"Dec  3 14:33:20 n k: " + log, log.decode().encode("utf-16"), gzip.compress(log)]
    return [*logs, *recordings, *(b"!" + body for body in bodies)]


def outcome(*chunks):
    try:
        return parse(*chunks, spans=True)[0]
    except InputError:
        return None


def check(data):
    if data.startswith(b"!"):  # a frame's body, which mutation alone would never get past the CRC
        data = frames.wrap(data[1:])
    records = outcome(data)
    with mock.patch.object(native, "MODULE", None), mock.patch.object(runs, "NATIVE", None):
        assert repr(outcome(data)) == repr(records)
    if data.isascii():
        assert outcome(data[: len(data) // 2], data[len(data) // 2 :]) == records
    formatter = Formatter(colour=False)
    for record in records or ():
        assert formatter.format(Line(NO_HEADER, record, [None]))[:-1].isprintable()
    assert jsonl.encode(Batch(records or ()), merged=True).count("\n") == len(records or ())
