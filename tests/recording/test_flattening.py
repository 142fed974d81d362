"""The host's counters, flattened by the C part, against the dicts that Python decodes."""

import attrs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import history, need, recordings
from tracer import Batch
from tracer.analysis import analyse
from tracer.recording import bodies, frames, runs, tables
from tracer.recording.encoder import Encoder
from tracer.recording.flattening import Flattener
from tracer.recording.inputs import Inputs
from tracer.recording.selection import Selection
from tracer.records import HostActivity, QueueEvict
from tracer.records.counts import Counts
from tracer.records.table import Table


@pytest.fixture(autouse=True, scope="module")
def built():
    need(runs.NATIVE, "the C part is not built")


def readings(dicts):
    return [HostActivity(time_ns=n, interval_ns=1, vmstat=rose) for n, rose in enumerate(dicts)]


def packed(dicts):
    records = [QueueEvict(time_ns=0, pid=7, gpu_id=10, trigger="svm"), *readings(dicts)]
    _, frame = Encoder().encode(Batch(records, header=recordings.header(trace_id="t")))
    return frame[frames.PREFIX_BYTES :]


def outcome(decode, body):
    try:
        return repr(list(tables.unpack(decode(body))))
    except tables.Malformed:
        return None


def is_flat(batch):
    return isinstance(batch.tables[HostActivity].column("vmstat"), Counts)


NAMES = st.sampled_from(["a", "b", "c", "pswpout", "", "é"])
RISES = st.integers(0, 2**17) | st.sampled_from([-1, 2**32, 2**63 - 1, 2**63])
DICTS = st.lists(st.dictionaries(NAMES, RISES, max_size=3), min_size=1, max_size=4)


@settings(max_examples=200)
@given(st.lists(DICTS, min_size=1, max_size=3), st.data())
def test_flattening_gives_the_same_records_or_the_same_refusal(columns, data):
    flattener = Flattener()
    for dicts in columns:
        body = bytearray(packed(dicts))
        if data.draw(st.booleans()):
            near = body.index(b"vmstat") + data.draw(st.integers(-2, 50))
            body[near] = data.draw(st.integers(0, 255))
        assert outcome(flattener.decode, bytes(body)) == outcome(bodies.decode, bytes(body))


@pytest.mark.parametrize(
    ("body", "flattens"),
    [
        (packed([{"a": 1}, {}, {"b": 2**63 - 1, "a": 0}]), True),
        (packed([{}]), True),
        (packed([{str(n): n} for n in range(256)]), True),
        (packed([{str(n): n} for n in range(257)]), False),
        (packed([{"one": 1, "two": 2}]).replace(b"two", b"one"), False),
    ],
    ids=["usual", "quiet", "256 names", "257 names", "a key twice"],
)
def test_what_is_flattened(body, flattens):
    assert is_flat(tables.unpack(Flattener().decode(body))) == flattens
    assert outcome(Flattener().decode, body) == outcome(bodies.decode, body)


def test_flat_columns_join_with_dicts():
    first, second = [{"a": 1}, {"b": 2}], [{"c": 3, "a": 4}]
    flat = tables.unpack(Flattener().decode(packed(second))).tables[HostActivity]
    joined = Table.join([Table.of(HostActivity, readings(first)), flat])
    assert joined.values("vmstat") == first + second


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = history.batches("node1", 7, each_second=False)
    return history.write_packed(tmp_path_factory.mktemp("flight"), made)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"since": 1234.5, "until": -777.5},
        {"around": "reset"},
        {"jobs": [9001]},
        {"pids": [1000]},
    ],
    ids=str,
)
def test_a_report_is_the_same_either_way(folder, options):
    def report(flatten):
        opened = Inputs([folder], Selection.of(**options), flatten=flatten)
        return attrs.asdict(analyse(opened, by="job"))

    assert any(is_flat(b) for b in Inputs([folder], flatten=True) if b.count(HostActivity))
    assert report(True) == report(False)
