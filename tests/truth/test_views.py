"""Every view against histories with a known truth. The commands, which are slow, get only a few."""

import json
import os
import re
from collections import Counter

import duckdb
import pytest

import tracer
from support import cli, histories, json_lines
from support.exports import trace_processor
from support.histories import SLOTS, S
from tracer.records.kfd import SPANS
from tracer.sinks.series import Series
from tracer.text import format_duration
from tracer.views.top.board import Board

# Between them these have every difficulty, which a test below makes sure of.
FEW_SEEDS = (7, 38)
FAULT_LINE = r"^\d+:\d\d:(\d\d)\S+ (?:(\S+) +)?page_fault +\S+ +([^\s\[]*?)\[?(\d+)\]? "


@pytest.fixture(scope="module", params=FEW_SEEDS)
def story(request, tmp_path_factory):
    return histories.make(request.param, tmp_path_factory.mktemp("story"))


def summed(processes, key, value):
    totals = Counter()
    for process in processes:
        totals[key(process)] += value(process)
    return +totals


def test_the_few_have_every_difficulty(tmp_path):
    made = [histories.make(seed, tmp_path) for seed in FEW_SEEDS]
    assert histories.difficulties(made) == histories.DIFFICULTIES


def test_the_rows_of_top(history):
    board = Board(is_local=False, clock=lambda: 0)
    with tracer.read(*history.paths) as recording:
        for batch in recording.batches():
            board.add(batch)
    board.read()
    rows = {row.subject.name: row for row in board.processes}
    assert rows.keys() == {process.name for process in history.processes}
    for true in history.processes:
        row = rows[true.name]
        assert tuple(row.figures) == (
            true.stalled_ns,
            true.faults,
            true.bytes_to_gpu,
            true.bytes_to_host,
        )
        assert row.subject.observed_ns == true.observed_ns


def test_the_metrics(history):
    series = Series(max_jobs=100)
    for path in history.paths_by_trace:
        with tracer.read(*path) as recording:
            for batch in recording.batches():
                series.add(batch.without(SPANS), 0)
    found = Counter()
    for group in series.snapshot(10 * S, lambda header: None):
        for key, value in group.values.items():
            found[key.family.name, group.labels["host"], group.labels.get("job_id")] += value

    def metric(name):
        return {key[1:]: value for key, value in found.items() if key[0] == name and value}

    def by_job(value):
        return summed(history.processes, lambda process: (process.host, process.job), value)

    gpus = {host.name: len(host.gpus) for host in history.hosts}
    assert metric("kfd_page_faults_total") == by_job(lambda p: p.faults)
    assert metric("kfd_migrated_bytes_total") == by_job(lambda p: p.bytes_to_gpu + p.bytes_to_host)
    assert metric("kfd_stalls_total") == by_job(lambda p: len(p.stalls) * gpus[p.host])
    assert metric("kfd_stall_cause_seconds_total") == pytest.approx(
        by_job(lambda p: p.stalled_ns / S)
    )
    for name, count in {
        "kfd_resets_total": lambda host: host.resets.total(),
        "kfd_vm_faults_total": lambda host: host.vm_faults,
    }.items():
        assert metric(name) == summed(history.hosts, lambda host: (host.name, None), count)


def test_report_and_diff(story, tmp_path):
    worst = max(story.processes, key=lambda process: process.stalled_ns)
    guard = f"stalled_ns>{worst.stalled_ns - 1}"
    done = cli("report", "--json", "--by", "job", "--fail-if", guard, *story.paths, status=3)
    report = json.loads(done.stdout)
    assert {
        p["name"]: (p["stalls"], p["stalled_ns"], p["faults"]) for p in report["processes"]
    } == {p.name: (len(p.stalls), p.stalled_ns, p.faults) for p in story.processes}
    by_job = summed(story.processes, lambda p: p.job, lambda p: p.stalled_ns)
    assert report["summary"].startswith(f"Job {by_job.most_common(1)[0][0]} lost most: ")

    folder = story.paths[0].parent
    figures = json.loads(cli("diff", "--json", folder, folder).stdout)["figures"]
    expected = {
        "duration": max(SLOTS - host.first_held for host in story.hosts) * S,
        "stalled": worst.stalled_ns,
        "stalled-share": max(p.stalled_ns / p.observed_ns for p in story.processes),
        "stalls": sum(len(p.stalls) for p in story.processes),
        "faults": sum(p.faults for p in story.processes),
        "migrated": sum(p.bytes_to_gpu + p.bytes_to_host for p in story.processes),
        "resets": sum(host.resets.total() for host in story.hosts),
        "vm-faults": sum(host.vm_faults for host in story.hosts),
    }
    assert {name: figures[name]["after"] for name in expected} == expected


def test_top_from_a_folder(story):
    wide = os.environ | {"COLUMNS": "160", "LINES": "100"}
    screen = cli("top", "--from", story.paths[0].parent, env=wide).stdout
    for true in story.processes:
        (line,) = re.findall(rf"^.* {true.pid} +{true.name} .*$", screen, re.MULTILINE)
        if true.stalled_ns:
            assert re.search(
                rf" {len(true.stalls)} +≥?{format_duration(true.stalled_ns)} ", line
            ), line


def test_tail(story):
    folder = story.paths[0].parent
    records = json_lines(cli("tail", "--json", "--from", folder).stdout)
    text = cli("tail", "--from", folder, "--kind", "page_fault").stdout
    for true in story.processes:
        names = [
            name
            for second, host, name, pid in re.findall(FAULT_LINE, text, re.MULTILINE)
            if (host, int(pid)) == (true.host, true.pid) and true.born <= int(second) <= true.last
        ]
        assert len(names) == true.faults
        # A line is printed as it comes, so those before the process's description have no name.
        assert set(names[3:]) <= {true.name}
        assert set(names) <= {true.name, ""}
    ended = {
        (record["host"], record["pid"], record["time_ns"] + record["duration_ns"])
        for record in records
        if record["kind"] == "stall" and record["outcome"] == "complete"
    }
    assert ended == {
        (true.host, true.pid, stall.time_ns + stall.duration_ns)
        for true in story.processes
        for stall in true.stalls
        if stall.outcome == "complete"
    }
    readings = [record["vmstat"] for record in records if record["kind"] == "host_activity"]
    compactions = sum(vmstat.get("compact_stall", 0) for vmstat in readings)
    assert compactions == sum(host.compactions for host in story.hosts)


def test_parquet(story, tmp_path):
    cli("export", *story.paths, "--format", "parquet", "-o", tmp_path / "out")

    def query(columns, kind, rest=""):
        files = f"read_parquet('{tmp_path}/out/*/kind={kind}/*.parquet', hive_partitioning = true)"
        return duckdb.sql(f"select {columns} from {files} {rest}").fetchall()

    stalls = query("name, job, time_ns, duration_ns, cause", "process_stall")
    assert Counter(stalls) == Counter(
        (true.name, true.job, stall.time_ns, stall.duration_ns, stall.cause)
        for true in story.processes
        for stall in true.stalls
    )
    by_job = summed(story.processes, lambda p: p.job, lambda p: p.stalled_ns)
    assert dict(query("job, sum(duration_ns)", "process_stall", "group by job")) == by_job
    faults = summed(story.processes, lambda p: p.host, lambda p: p.faults)
    assert dict(query("host, count(*)", "page_fault", "group by host")) == faults
    resets = summed(story.hosts, lambda host: host.name, lambda host: host.resets.total())
    assert (
        dict(query("host, count(*)", "incident", "where id = 'gpu-reset' group by host")) == resets
    )


def test_perfetto(story, tmp_path):
    path = tmp_path / "trace.pftrace"
    cli("export", *story.paths, "--format", "perfetto", "-o", path)
    with trace_processor(path) as query:
        slices = query(
            "select s.category, s.dur, gpu.name as gpu, owner.name as owner from slice s "
            "join track row on s.track_id = row.id join track gpu on row.parent_id = gpu.id "
            "join track owner on gpu.parent_id = owner.id "
            "where s.category in ('page_fault', 'stall')"
        )
    for true in story.processes:
        own = [row for row in slices if re.search(rf"\b{true.name}\b", row[3])]
        assert sum(row[0] == "page_fault" for row in own) == true.faults
        # Each GPU has its own slice. The first to stop has the whole length.
        lengths = {row[1] for row in own if row[0] == "stall"}
        assert lengths >= {
            stall.duration_ns for stall in true.stalls if stall.outcome == "complete"
        }
