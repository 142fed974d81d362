"""The rows that numpy spells are those that plain Python spells."""

import csv as stock_csv
import io
import tracemalloc

import attrs
from hypothesis import given, settings
from hypothesis import strategies as st

from support import exports as made
from tracer import Batch, records
from tracer.export import cells, csv, jsonl, jsonl_bulk


def around_powers_of_ten(lowest, highest):
    edges = [sign * 10**power + step for power in range(20) for sign in (1, -1) for step in (-1, 0)]
    inside = [edge for edge in (*edges, lowest, highest) if lowest <= edge <= highest]
    return st.sampled_from(inside) | st.integers(lowest, highest)


SIGNED = st.none() | around_powers_of_ten(1 - 2**63, 2**63 - 1)
RECORDS = st.one_of(
    st.builds(
        records.Counter,
        time_ns=SIGNED,
        name=st.sampled_from(["", "cycles", *made.HOSTILE]),
        value=st.none() | around_powers_of_ten(0, 2**64 - 2),
        delta=SIGNED,
        scale=st.none() | st.floats(allow_nan=False),
    ),
    st.builds(
        records.QueueRestore,
        time_ns=st.integers(made.START, made.START + 10**6),
        pid=around_powers_of_ten(1 - 2**31, 2**31 - 1),
        gpu_id=around_powers_of_ten(0, 2**32 - 2),
        rescheduled=st.booleans(),
    ),
    st.sampled_from([*made.every_kind(), *made.every_kind(bare=True)]),
)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.lists(RECORDS, max_size=12), st.booleans())
def test_any_records_are_spelled_alike(found, simulated):
    batch = Batch(found, header=made.origin("a%s\n", simulated=simulated))
    for merged in False, True:
        in_bulk = b"".join(jsonl_bulk.spell(batch, merged=merged))
        assert in_bulk.decode() == jsonl.encode(batch, merged=merged)

    encoder = csv.Encoder(batch.tables or [records.Lost])
    text = b"".join([encoder.title, *encoder.encode(batch)]).decode()
    for row, record in zip(stock_csv.DictReader(io.StringIO(text)), found, strict=True):
        for name, value in made.as_dict(record).items():
            if value is None or type(value) in (int, float):
                assert row[name] == ("" if value is None else str(value))


def test_a_long_batch_keeps_its_order_across_runs():
    found = [event for at in range(1500) for event in (*made.fault(at, at + 1), made.copy(at, at))]
    batch = Batch(found, header=made.origin())
    in_bulk = b"".join(jsonl_bulk.encode(batch, merged=True))
    assert in_bulk.decode() == jsonl.encode(batch, merged=True)


def test_one_long_name_does_not_pad_all_the_rows(monkeypatch):
    monkeypatch.setattr(cells, "MAX_PADDED_BYTES", 2**20)
    found = [made.call(at, 1) for at in range(2000)]
    found[700] = attrs.evolve(found[700], name="x" * 300_000)
    batch = Batch(found)
    tracemalloc.start()
    in_bulk = b"".join(jsonl_bulk.encode(batch, merged=False))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert in_bulk.decode() == jsonl.encode(batch, merged=False)
    assert peak_bytes < 10 * 2**20  # padding every row would take 600 MB
