"""The Parquet export as DuckDB and pyarrow read it, and the queries in the docs."""

import datetime
import json
import os
import random
import re

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support import ROOT, cli, open_fds
from support import exports as made
from support.exports import GPU, MS, OTHER_GPU, START, UNIX, S
from support.recordings import write_batches
from tracer import Batch, InputError, records
from tracer.export import parquet
from tracer.records.schema import KINDS, fields

SETUP, *QUERIES = re.findall(r"```sql\n(.*?)```", (ROOT / "docs/exports.md").read_text(), re.DOTALL)
BY_PROCESS = """
select host, pid, count(*) as stalls, sum(duration_ns) as stalled_ns,
       max(duration_ns) as longest_stall_ns
from records('process_stall') group by all
"""


@pytest.fixture
def sql(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("history")
    offline = {"autoinstall_known_extensions": False, "threads": 1}
    with duckdb.connect(config=offline) as database:
        database.execute("set timezone = 'UTC'")

        def query(text):
            database.execute(SETUP.replace("create", "create or replace"))
            return database.sql(text).to_arrow_table().to_pylist()

        yield query


def busy_host(host, seed):
    """Stalls that overlap across GPUs, lose their end or stay open; migrations that fail."""
    rng, found = random.Random(seed), []
    for pid in 1, 2:
        for step in range(30):
            at = step * 10 * MS
            for gpu_id in GPU, OTHER_GPU:
                start = at + rng.randrange(4) * MS
                found += made.stall(start, start + rng.randrange(1, 5) * MS, pid, gpu_id)
            found += made.fault(at, at + 5 * MS, pid, address=made.HIGH_ADDRESS)
            error, size_bytes = rng.choice([0, 0, None, -12]), 4096 * rng.randrange(1, 99)
            to = 0 if step % 2 else GPU
            found += made.migration(at + MS, at + 2 * MS, pid, to, 2**63, size_bytes, error)
    for gpu_id in GPU, OTHER_GPU:
        found += made.stall(S + gpu_id, None, 1, gpu_id) + made.stall(3 * S, None, 2, gpu_id)
    found += [
        made.fault(S, S)[0],
        made.migration(S, S)[0],
        records.Lost(time_ns=START + 2 * S, where="driver"),
        records.Lost(time_ns=START + 2 * S, where="sink", count=40, kinds=("sample",)),
        records.Dropped(time_ns=START + 2 * S, pid=9, count=3),
        records.VmFault(time_ns=START + 4 * S, gpu_id=GPU, tid=1, name="train"),
        records.ResetStart(time_ns=START + 4 * S, gpu_id=GPU, sequence=1),
        records.ResetEnd(time_ns=START + 5 * S, gpu_id=GPU, sequence=1),
    ]
    return made.trace(made.in_order(found), made.origin(host), START + 6 * S)


@pytest.mark.parametrize(
    "narrowing", [[], ["--since", "52ms", "--until", "4.5s"], ["--pid", "007:2,node/b:1"]]
)
def test_the_totals_of_the_queries_equal_the_reports(sql, tmp_path, narrowing):
    files = [
        write_batches(tmp_path / f"{seed}.msgpack", busy_host(host, seed))
        for seed, host in enumerate(["007", "node/b"])
    ]
    cli("export", *files, "--format", "parquet", "-o", "history", *narrowing)
    report = json.loads(cli("report", *files, "--json", *narrowing).stdout)
    processes = {(process["host"], process["pid"]): process for process in report["processes"]}
    jobs, paging, ranges, health, loss = map(sql, QUERIES)
    stalls = sql(BY_PROCESS)
    totals = {name: sum(row[name] for row in stalls) for name in ("stalls", "stalled_ns")}
    assert jobs == [{"job": None, "cause": "unproven"} | totals]

    for rows in stalls, paging:
        assert {(row["host"], row["pid"]) for row in rows} == set(processes)
        for row in rows:
            assert row == {name: processes[row["host"], row["pid"]][name] for name in row}
            assert all(row.values())
    assert {row["address"] for row in ranges} == {hex(2**63)}
    assert len(ranges) == len(processes)
    day = {"day": datetime.date(2026, 2, 25), "pci_address": None, "times": 1}
    assert health == [
        day | {"host": host, "id": name}
        for host in ("007", "node/b")
        for name in ("gpu-reset", "vm-fault")
        if name == "gpu-reset" or (host, 1) in processes  # the fault is that process's
    ]
    assert sorted(tuple(row.values()) for row in loss if row["host"] == "007") == [
        ("007", "driver", 2, 3, 1),
        ("007", "sink", 1, 40, 0),
    ]


def test_the_queries_read_several_exports_and_kinds_that_never_happened(sql, tmp_path):
    write_batches("quiet.msgpack", made.trace([]))
    cli("export", "quiet.msgpack", "--format", "parquet", "-o", "history/monday")
    assert list(map(sql, QUERIES)) == [[]] * 5
    (tmp_path / "night.log").write_text("9 1000 -42 d298 1\na 1700 -42 d298 0\n")
    cli("export", "night.log", "--format", "parquet", "-o", "history/tuesday")
    assert sql(BY_PROCESS) == [
        {"host": "night.log", "pid": 42, "stalls": 1, "stalled_ns": 700, "longest_stall_ns": 700}
    ]
    assert sql("select unix_ns, time from records('stall')") == [{"unix_ns": None, "time": None}]


def test_every_field_of_every_kind_comes_back(sql, tmp_path):
    found = [*made.every_kind("a\n\x1b=é"), *made.every_kind(bare=True)]
    header = made.origin(simulated=True, command=("./app", "-n"))
    parquet.write(made.trace(found, header), "history", KINDS)
    for kind in KINDS:
        (file,) = tmp_path.glob(f"history/host=node1/kind={kind.kind}/*")
        table = pq.ParquetFile(file).read()
        maps = [field.name for field in table.schema if pa.types.is_map(field.type)]
        for row, record in zip(
            table.to_pylist(), [r for r in found if type(r) is kind], strict=True
        ):
            row |= {name: dict(row[name]) for name in maps if row[name] is not None}
            assert (row.pop("trace_id"), row.pop("simulated")) == (header.trace_id, True)
            assert row.pop("unix_ns") == header.unix_ns(record.time_ns)
            time = row.pop("time")
            assert time is None or time.isoformat() == "2026-02-25T06:13:20.001000+00:00"
            for free_form in row.keys() & {"fields", "values"}:
                row[free_form] = json.loads(row[free_form] or "null")
            row = {name: tuple(v) if isinstance(v, list) else v for name, v in row.items()}
            assert row == made.as_dict(record)
    everything = "read_parquet('history/**/*.parquet', union_by_name = true)"
    assert len(sql(f"select * exclude (time) from {everything}")) == len(found) + 1
    assert sql(f"select distinct typeof(address) t from {everything}") == [{"t": "UBIGINT"}]
    assert sql("select command, end_ns, complete, unix_ns from records('trace')") == [
        {"command": ["./app", "-n"], "end_ns": START + 100 * S, "complete": True, "unix_ns": UNIX}
    ]
    assert pq.read_table("history", filters=[("kind", "=", "stall")]).num_rows == 2


def test_no_field_takes_the_name_of_a_column_of_ours():
    ours = {"kind", "host", "unix_ns", "time", "trace_id", "simulated"}
    assert [kind for kind in KINDS if ours & set(fields(kind)) or kind.kind == "trace"] == []


def test_a_hosts_name_stays_one_folder_and_reads_back(sql, tmp_path):
    hosts = [*made.HOSTILE, "..", "NULL", "null", "a=b/kind=x", "*", "1", "a b+c"]
    long = ["é" * 300 + "a", "é" * 300 + "b", "b" + "é" * 300 + "a"]
    batches = [
        b for host in hosts + long for b in made.trace([made.kernel(0, 1)], made.origin(host))
    ]
    parquet.write(batches, "history", [])
    assert os.listdir(tmp_path) == ["history"]
    folders = os.listdir("history")
    assert len(folders) == len(hosts + long)
    assert all(re.fullmatch(r"host=[\w%.~-]+", name, re.ASCII) for name in folders)
    read = {row["host"] for row in sql("select host from records('kernel')")}
    assert set(hosts) <= read
    assert len(read) == len(folders)


@pytest.mark.parametrize(("row_group", "files"), [(1000, 12), (10, 36)])
def test_interleaved_hosts_lose_nothing_when_files_and_memory_run_out(
    sql, tmp_path, monkeypatch, row_group, files
):
    monkeypatch.setattr(parquet, "MAX_HELD_BYTES", 200_000)
    monkeypatch.setattr(parquet, "MAX_OPEN_FILES", 3)
    monkeypatch.setattr(parquet, "ROW_GROUP_RECORDS", row_group)
    headers = [made.origin(f"n{n}") for n in range(12)]
    kernels = [made.kernel(step, 1, f"k{step}") for step in range(30)]
    before = len(open_fds())

    def batches():
        for kernel in kernels:
            for header in headers:
                assert len(open_fds()) <= before + 3 + 1
                yield Batch([kernel], header=header)

    parquet.write(batches(), "history", [])
    assert len(open_fds()) == before
    assert len(list(tmp_path.glob("history/*/kind=kernel/*"))) == files
    rows = sql("select host, name, time_ns from records('kernel')")
    assert sorted(tuple(row.values()) for row in rows) == sorted(
        (header.host, kernel.name, kernel.time_ns) for header in headers for kernel in kernels
    )


def test_a_long_file_is_followed_by_another(sql, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "ROW_GROUP_RECORDS", 1)
    monkeypatch.setattr(parquet, "MAX_ROW_GROUPS", 2)
    whole = Batch([made.kernel(step, 1) for step in range(5)], header=made.origin())
    parquet.write(whole.pieces(1), "history", [])
    files = sorted(tmp_path.glob("history/*/kind=kernel/*"))
    assert [pq.read_metadata(file).num_rows for file in files] == [2, 2, 1]


def test_a_value_that_its_column_cannot_hold_is_named(tmp_path):
    sample = records.Sample(time_ns=1, event="e", pid=1, tid=1, callchain=(-1,))
    with pytest.raises(InputError, match="callchain of a sample record"):
        parquet.write(made.trace([sample]), str(tmp_path), [])
