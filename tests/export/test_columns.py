"""`Recording.to_numpy` and `Recording.to_arrow`."""

import attrs
import numpy as np
import pyarrow as pa
import pytest

import tracer
from support import exports as made
from support.exports import GPU, START, UNIX
from support.recordings import write_batches
from tracer import records
from tracer.records import arrays
from tracer.records.arrays import to_arrow, to_numpy
from tracer.records.schema import KINDS


@pytest.fixture
def recording(tmp_path):
    first = [*made.migration(0, 10, address=made.HIGH_ADDRESS), made.migration(20, 0, to=0)[0]]
    write_batches(tmp_path / "a.msgpack", made.trace(first, made.origin("a")))
    other = made.origin("b", start_ns=START - 5, simulated=True)
    write_batches(tmp_path / "b.msgpack", made.trace(made.migration(1, 4, error=-12), other))
    with tracer.read(tmp_path) as opened:
        yield opened


EXPECTED = {
    "address": [made.HIGH_ADDRESS, 0x7F00_0000_0000, 0x7F00_0000_0000],
    "dst_gpu_id": [GPU, 0, GPU],
    "duration_ns": [10, None, 3],
    "error": [0, None, -12],
    "outcome": ["complete", "open", "complete"],
    "unix_ns": [UNIX, UNIX + 20, UNIX + 6],
    "host": ["a", "a", "b"],
    "simulated": [False, False, True],
}


def test_numpy_masks_what_nobody_measured(recording):
    columns = recording.to_numpy(records.Migration)
    assert {name: columns[name].tolist() for name in EXPECTED} == EXPECTED
    assert columns["duration_ns"].sum() == 13
    assert (type(columns["address"]), columns["address"].dtype) == (np.ndarray, np.uint64)
    assert columns["address"].flags.writeable


def test_arrow_has_plain_types(recording):
    table = recording.to_arrow("migration")
    assert table.select(list(EXPECTED)).to_pydict() == EXPECTED
    assert table["address"].type == pa.uint64()
    assert table.sort_by([("host", "descending")])["host"].to_pylist() == ["b", "a", "a"]


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.kind)
def test_each_kind_has_its_values_and_the_same_types_when_there_are_none(kind):
    found = [made.example(kind, "a"), made.example(kind, "b", bare=True), made.example(kind, "c")]
    first, whole, last = made.trace(found)
    batches = [first, *whole.pieces(1), last]
    columns, none = to_numpy(batches, kind), to_numpy([], kind)
    for name in made.as_dict(found[0]):
        assert columns[name].tolist() == [getattr(record, name) for record in found]
    assert {name: (type(a), a.dtype, 0) for name, a in columns.items()} == {
        name: (type(a), a.dtype, len(a)) for name, a in none.items()
    }
    assert to_arrow(batches, kind).schema == to_arrow([], kind).schema


def test_a_trigger_from_a_newer_driver_keeps_its_number():
    events = [made.stall(0, None, trigger=name)[0] for name in ("unknown_9", "svm", "unknown_-1")]
    names = [event.trigger for event in events]
    assert to_numpy(made.trace(events), "queue_evict")["trigger"].tolist() == names
    assert to_arrow(made.trace(events), "queue_evict")["trigger"].to_pylist() == names


def test_a_wall_clock_time_past_64_bits_is_unknown():
    late = attrs.evolve(made.kernel(0, 1), time_ns=2**63 - 1)
    assert to_numpy(made.trace([late]), "kernel")["unix_ns"].tolist() == [None]


def test_a_wrong_kind_is_the_callers_mistake(recording):
    with pytest.raises(ValueError, match=r"'stalls' is not a kind .* stall,"):
        recording.to_numpy("stalls")
    with pytest.raises(TypeError):
        recording.to_arrow(int)


def test_columns_are_read_in_place_and_rows_are_taken_in_order():
    found = [*made.migration(0, 10, error=None), *made.stall(3, 4), *made.migration(20, 30, to=0)]
    batch = tracer.Batch(found)
    ends = batch.tables[records.MigrateEnd]
    assert arrays.raw(ends, "time_ns").tolist() == [START + 10, START + 30]
    assert arrays.missing(ends, "error").tolist() == [True, False]
    assert arrays.equals(ends, "trigger", "pagefault_cpu").tolist() == [False, True]
    assert arrays.places(batch, records.MigrateEnd).tolist() == [1, 5]
    masks = {records.MigrateEnd: np.array([False, True]), records.QueueEvict: np.array([True])}
    assert list(arrays.take(batch, masks)) == [found[2], found[5]]
    every = tracer.Batch(made.every_kind() + made.every_kind(bare=True))
    second = dict.fromkeys(every.tables, np.array([False, True]))
    assert list(arrays.take(every, second)) == made.every_kind(bare=True)
