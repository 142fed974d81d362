"""Whatever values a recording holds, every view is made, and prints only text."""

import json
import typing

import attrs
from hypothesis import given, settings
from hypothesis import strategies as st

from support.report import HOSTILE, paired
from tracer import Batch, Gpu
from tracer.analysis import Live, analyse
from tracer.analysis.process_stalls import ProcessStalls
from tracer.records.kfd import SPANS
from tracer.records.schema import KINDS, fields
from tracer.views.report import comparison, page, screen

EDGES = {
    "i4": [1, 1, 2, -1, 2**31 - 1, 1 - 2**31],
    "u4": [0, 1, 1, 2**32 - 2],
    "i8": [0, 1, 10**9, 5 * 10**9, -1, 2**63 - 1, 1 - 2**63],
    "u8": [0, 4096, 4096, 2**21, 2**61, 2**64 - 2],
    "f8": [0.0, 1e-9, -1.0, 1e308],
}
TEXTS = st.sampled_from(["", "page-faults", HOSTILE])


def of_type(annotation):
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is tuple:
        return st.lists(of_type(arguments[0]), max_size=2).map(tuple)
    if origin is dict:
        return st.dictionaries(st.just("compact_stall") | TEXTS, of_type(arguments[1]), max_size=2)
    return TEXTS if annotation is str else st.sampled_from(EDGES["i8"])


def values(field):
    if field.form == "number":
        found = st.sampled_from(EDGES[field.dtype])
    elif field.form == "enum":
        found = st.sampled_from([*field.names, "unknown_-7"])
    else:
        found = st.booleans() if field.form == "flag" else of_type(field.type)
    return found | st.none() if field.optional else found


RECORDS = st.one_of(
    st.builds(kind, **{name: values(field) for name, field in fields(kind).items()})
    for kind in KINDS
)
HEADERS = st.fixed_dictionaries(
    {
        "start_ns": st.sampled_from([None, *EDGES["i8"]]),
        "start_unix_ns": st.sampled_from([None, *EDGES["i8"]]),
        "pid": st.sampled_from([None, 1]),
        "gpus": st.sampled_from([(), (Gpu(gpu_id=1),), (Gpu(gpu_id=1, architecture=HOSTILE),)]),
        "settings": st.sampled_from([{}, {"kfd": None}, {"kfd": 3}, {"kfd": {"kinds": 3}}]),
    }
)


# What these hold is a moment or a name from the input, and not a total.
NOT_TOTALS = {"pid", "namespace_pid", "culprit_pid", "rank", "exit_status", "signal", "pids"}
NOT_TOTALS |= {"time_ns", "unix_ns", "start_unix_ns", "end_ns", "offset_ns", "values"}


def negative_totals(value, name=None):
    if isinstance(value, dict):
        for key in value.keys() - NOT_TOTALS:
            yield from negative_totals(value[key], key)
    elif isinstance(value, list):
        for item in value:
            yield from negative_totals(item, name)
    elif isinstance(value, int) and value < 0:
        yield name, value


@settings(max_examples=60)
@given(
    st.lists(RECORDS, min_size=15, max_size=60),
    HEADERS,
    st.sampled_from([None, 1, 2**63 - 1]),
    st.sampled_from([None, "job", "host", "cause", "day"]),
)
def test_every_view_survives(records, header, end, by):
    batches = paired([r for r in records if type(r) not in SPANS], end=end, **header)
    batches.append(Batch([r for r in records if type(r) in SPANS], header=batches[0].header))
    report = analyse(batches, by=by, charts=True)
    assert "<img" not in page.render(report)
    counts = []
    live, stalls = Live(on_count=counts.append), ProcessStalls()
    for batch in batches:
        live.add(batch)
        stalls.add(batch)
    assert all(count.amount > 0 for count in counts)
    assert all((row.duration_ns or 0) >= 0 for row in stalls.finish())
    assert all(min(attrs.astuple(p.totals)[:2]) >= 0 for p in live.snapshot().processes)
    assert list(negative_totals(report.to_dict())) == []
    json.dumps(report.to_dict(), allow_nan=False)
    fitted = screen.fitted(report, width=80, height=22)
    rest = *screen.full(report, width=40), *screen.short(report, width=80)
    assert len(fitted) <= 22
    for line in *fitted, *rest, *comparison.lines(report, report, width=80):
        assert line.text.isprintable()
