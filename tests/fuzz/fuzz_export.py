"""Any numbers that a recording's columns can hold, narrowed and then written in every format."""

import contextlib
import io
import itertools
import random
from array import array

from tracer import Batch, End, Header, InputError
from tracer.export import csv, jsonl, jsonl_bulk
from tracer.export.derived import with_derived_rows
from tracer.export.perfetto import timeline
from tracer.recording.narrowing import Selector
from tracer.recording.selection import Moment, Selection
from tracer.records import arrays as columns
from tracer.records import arrow, derived
from tracer.records.schema import KINDS, fields
from tracer.records.table import Table, pack

EDGES = 0, 1, 2, 1000, 2**31 - 1, 2**31, 2**32 - 1, 2**62, 2**63 - 1, 2**63, 2**63 + 1, 2**64 - 1
ALL = [kind.kind for kind in (*KINDS, *derived.KINDS)]
TEXTS = "", "a", "=\n\x1b%s\0", "é" * 5000


def seeds():
    return [random.Random(seed).randbytes(200) for seed in range(40)]


def _column(field, pick):
    if field.form == "text":
        return pack(field, [pick(TEXTS) for _ in range(3)])
    if field.form == "object":
        container, (first, second) = field.type.__origin__, field.type.__args__

        def item(kind):
            return pick(TEXTS) if kind is str else pick((*EDGES, -1, -(2**63)))

        return [
            {pick(TEXTS): item(second)} if container is dict else (item(first),) for _ in range(3)
        ]
    if field.dtype == "f8":
        return array("d", [pick((0.0, -1.0, 1e308, float("inf"), float("nan")))] * 3).tobytes()
    return b"".join(pick(EDGES).to_bytes(8, "little")[: field.width] for _ in range(3))


def check(data):
    stream = itertools.cycle(data or b"\0")

    def pick(choices):
        return choices[next(stream) % len(choices)]

    times = None, 0, 1000, 2**62, 2**63 - 1
    header = Header(
        trace_id="t", host=pick((None, *TEXTS)), start_ns=pick(times), start_unix_ns=pick(times)
    )
    tables = [
        Table(kind, 3, {name: _column(field, pick) for name, field in fields(kind).items()})
        for kind in dict.fromkeys(pick(KINDS) for _ in range(6))
    ]
    end = End(time_ns=pick((*times, 1 - 2**63)))
    batches = [Batch.from_tables(tables, header=header, end=end)]
    moments = [Moment(ns, origin) for ns in (0, 500, 10**30) for origin in ("start", "end", "unix")]
    selection = pick(
        [
            Selection(),
            Selection(since=pick(moments)),
            Selection(since=pick(moments), until=pick(moments)),
            Selection(around=pick(("reset", "vm-fault", "stall"))),
            Selection(pids=frozenset({(None, 1)})),
        ]
    )
    with contextlib.suppress(InputError):
        if selection:
            selector = Selector(selection)
            selector.search(lambda needs: batches)
            batches = list(selector.narrow(batches))
        batches = list(with_derived_rows(batches, print))
        timeline.write(batches, io.BytesIO().write, wall_clock=pick((False, True)), kinds=ALL)
        for batch in batches:
            assert b"".join(csv.Encoder(batch.tables).encode(batch)).count(b"\n") == len(batch)
            in_bulk = b"".join(jsonl_bulk.spell(batch, merged=True))
            assert in_bulk.decode() == jsonl.encode(batch, merged=True)
            arrow.describe(batch.header, end)
            for kind, table in batch.tables.items():
                assert len(columns.to_numpy([batch], kind)["time_ns"]) == table.length
                columns.to_arrow([batch], kind).validate(full=True)
