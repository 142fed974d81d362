import csv
import io
import json

import hypothesis
import hypothesis.strategies as st
import pytest

from support import cli
from support import exports as made
from support.recordings import write_batches
from tracer import Batch, records
from tracer.export.csv import Encoder, cell
from tracer.records.schema import KINDS


def rows_of(found, header=None, kinds=KINDS):
    encoder = Encoder(kinds)
    text = b"".join(
        [encoder.title, *encoder.encode(Batch(found, header=header or made.origin()))]
    ).decode()
    return list(csv.DictReader(io.StringIO(text), strict=True))


def spelled(value):
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, separators=(",", ":"))


def test_every_field_is_in_its_column_and_the_order_is_kept():
    found = [*made.every_kind("a, b"), *made.every_kind(bare=True)]
    header = made.origin("50%s", simulated=True)
    for row, record in zip(rows_of(found, header), found, strict=True):
        ours = {"kind": record.kind, "host": "50%s", "simulated": True}
        values = made.as_dict(record) | ours | {"unix_ns": header.unix_ns(record.time_ns)}
        assert row == {name: spelled(values.get(name)) for name in row}
        assert set(values) <= set(row)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("=cmd()", "'=cmd()"),
        ("+1", "'+1"),
        ("-2+3", "'-2+3"),
        ("@SUM(A1)", "'@SUM(A1)"),
        ("  =1", "'  =1"),
        ("\t=1", "\\t=1"),
        ("\r=1", "\\r=1"),
        ("\uff1d1", "'\uff1d1"),
        ('a;"=1', "a;'\"=1"),
        ("x=1, y-2", "x=1, y-2"),
        ("\x1b[2J\n", "\\x1b[2J\\n"),
        ("größe", "größe"),
    ],
)
def test_names_stay_text(name, expected):
    fault = records.VmFault(time_ns=1, gpu_id=1, tid=1, name=name)
    (row,) = rows_of([fault], made.origin(name))
    assert (row["name"], row["host"]) == (expected, expected)


@hypothesis.given(st.text("=+-@;,\"' \t\n\r\0\x1b\u2028a1"))
def test_no_cell_is_a_formula_whichever_separator_splits_it(name):
    line = f"first,{cell(name)},last"
    assert line.isprintable()
    assert len(next(csv.reader([line], strict=True))) == 3
    for separator in ",;":
        for found in next(csv.reader([line], delimiter=separator)):
            assert not found.lstrip().startswith(tuple("=+-@"))


def test_chosen_kinds_give_narrow_rows_and_negative_numbers_stay_numbers(tmp_path):
    found = [*made.stall(1, 4), *made.migration(5, 6, address=4096, error=-12)]
    path = write_batches(tmp_path / "a.msgpack", made.trace(found))
    assert cli("export", path, "--format", "csv", "--kind", "migrate_end").stdout == (
        "kind,time_ns,unix_ns,host,pid,address,size_bytes,src_gpu_id,dst_gpu_id,trigger,error,"
        "simulated\nmigrate_end,1000000000006,1772000000000000006,node1,1,4096,2097152,0,53912,"
        "pagefault_gpu,-12,false\n"
    )
