"""A user's own kind of record reaches every export, also where its class is not imported."""

import csv
import io
import subprocess
import sys
from typing import Literal

import attrs
import duckdb
import pytest

from support import cli, json_lines
from support import exports as made
from support.exports import START, trace_processor
from support.recordings import write_batches
from tracer import records
from tracer.export import parquet


@attrs.frozen(kw_only=True)
class ExportedRequest(records.Record):
    pid: int
    duration_ns: int | None
    address: str  # one of our fields' names, with another type
    state: Literal["queued", "done"]
    load: float | None = None
    deltas: tuple[int, ...] = ()
    scores: dict[str, float] = attrs.field(factory=dict)


FOUND = [
    ExportedRequest(
        time_ns=START + 5, pid=1, duration_ns=20, address="=a", state="done", deltas=(-1, 2)
    ),
    ExportedRequest(
        time_ns=START + 9, pid=1, duration_ns=None, address="b", state="queued", scores={"p": 0.5}
    ),
]


@pytest.fixture
def recording(tmp_path):
    return write_batches(tmp_path / "a.msgpack", made.trace([*made.stall(0, 1), *FOUND]))


def test_json_lines(recording):
    done = cli("export", recording, "--format", "jsonl", "--kind", "exported_request")
    assert json_lines(done.stdout) == [
        {"kind": "exported_request"} | made.as_dict(record) | {"deltas": list(record.deltas)}
        for record in FOUND
    ]


def test_csv_finds_its_columns_and_says_when_a_pipe_hides_them(recording):
    rows = csv.DictReader(io.StringIO(cli("export", recording, "--format", "csv").stdout))
    assert [(row["address"], row["state"], row["deltas"]) for row in rows if row["state"]] == [
        ("'=a", "done", "[-1,2]"),
        ("b", "queued", "[]"),
    ]
    piped = cli("export", "-", "--format", "csv", input=recording.read_bytes(), text=False)
    assert piped.stdout.count(b"\nexported_request,") == 2
    assert b"the fields of exported_request have no columns" in piped.stderr


def test_a_kind_that_is_nowhere_is_refused_from_a_file_or_a_pipe(recording):
    for source, data in (recording, b""), ("-", recording.read_bytes()):
        options = {"input": data, "text": False, "status": 2}
        done = cli("export", source, "--format", "jsonl", "--kind", "stal", **options)
        assert b"no kind 'stal'; try stall" in done.stderr


def test_parquet(recording, tmp_path):
    cli("export", recording, "-o", tmp_path / "out.parquet")
    rows = duckdb.sql(
        f"select address, deltas, scores['p'] from '{tmp_path}/*/*/kind=exported_request/*.parquet'"
    )
    assert rows.fetchall() == [("=a", [-1, 2], None), ("b", [], 0.5)]


def test_parquet_takes_two_versions_of_a_kind_and_can_spill_them(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "MAX_HELD_BYTES", 4000)
    batches = []
    for field in "old", "new":
        kind = attrs.make_class(
            "Versioned", {field: attrs.field(type=int)}, (records.Record,), kw_only=True
        )
        kind.__annotations__ = {field: int}
        first, whole, last = made.trace([kind(time_ns=n, **{field: n}) for n in range(5)])
        batches += [first, *whole.pieces(1), last]
    parquet.write(batches, str(tmp_path), [])
    files = f"read_parquet('{tmp_path}/*/kind=versioned/*', union_by_name = true)"
    assert duckdb.sql(f"select sum(old), sum(new) from {files}").fetchall() == [(10, 10)]


def test_perfetto(recording, tmp_path):
    cli("export", recording, "-o", tmp_path / "out.pftrace")
    with trace_processor(tmp_path / "out.pftrace") as query:
        rows = query(
            "select dur, extract_arg(arg_set_id, 'debug.address') from slice "
            "where name = 'exported_request' order by ts"
        )
        assert rows == [(20, "=a"), (0, "b")]


def test_numpy_and_arrow_find_it_by_name(recording):
    code = (
        "import sys, tracer\n"
        "with tracer.read(sys.argv[1]) as recording:\n"
        "    print(*recording.to_numpy('exported_request')['state'])\n"
        "    print(recording.to_arrow('exported_request')['deltas'].to_pylist())\n"
    )
    done = subprocess.run([sys.executable, "-c", code, recording], capture_output=True, text=True)
    assert done.stdout == "done queued\n[[-1, 2], []]\n", done.stderr
