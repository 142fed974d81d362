"""Past a table's limit comes a refusal, or a note and totals that are still right."""

import pytest

from support.recordings import GPU0
from support.report import (
    BASE,
    MIB,
    MS,
    PID,
    US,
    S,
    fault,
    host,
    ids,
    kernel,
    move,
    paired,
    ping_pong,
    report_on,
    stall,
)
from tracer import InputError
from tracer import records as r
from tracer.analysis import analyse


@pytest.fixture
def limit(monkeypatch):
    monkeypatch.setattr("tracer.analysis.totals.state.CHUNK", 100)
    return lambda name, value: monkeypatch.setattr(f"tracer.analysis.totals.{name}", value)


def limited(report):
    return [note.title for note in report.notes if note.id == "limit"]


def test_too_many_processes_are_refused(limit):
    limit("state.MAX_PROCESSES", 50)
    events = [e for pid in range(51) for e in fault(pid, BASE, pid=pid * 70_000)]
    assert len(report_on(events[:-2]).processes) == 50
    with pytest.raises(InputError, match=r"more than 50 processes.*--pid"):
        report_on(events)


def test_too_many_names_are_refused(limit):
    limit("tables.MAX_NAMES", 50)
    with pytest.raises(InputError, match="more than 50 names of kernels"):
        report_on([e for n in range(60) for e in kernel(n, 1, f"k{n}")])


def test_a_hot_range_outlasts_many_cold_ones(limit):
    limit("ranges.MAX_RANGES", 200)
    cold = (move(n * MS, n << 22, MIB, "prefetch", to="gpu", length=US) for n in range(5000))
    report = report_on(sum(cold, ping_pong(S, 40)))
    assert (report.ranges[0].address, report.ranges[0].round_trips) == (BASE, 40)
    assert report.processes[0].bytes_to_gpu == 5080 * MIB
    assert len(limited(report)) == 1


def test_a_large_range_keeps_its_faults_when_its_pages_are_dropped(limit):
    limit("ranges.MAX_RANGES", 200)
    events = [e for n in range(2048) for e in fault(n * MS, BASE + n * 4096)]
    for moves in [], move(0, BASE, 8 * MIB, "prefetch", to="gpu"):
        report = report_on(events + moves)
        assert ([hot.faults for hot in report.ranges], limited(report)) == ([2048], [])


def test_stalls_past_the_limit_still_add_up(limit):
    limit("stalls.MAX_STALLS", 100)
    report = report_on(
        [e for n in range(500) for e in stall(n * 30 * MS, MS + n * US, retries=1)], piece=64
    )
    (found,) = report.processes
    assert (found.stalls, found.retries, found.longest_stall_ns) == (500, 500, MS + 499 * US)
    assert found.stalled_ns == sum(MS + n * US for n in range(500))
    assert len(limited(report)) == 1


def test_old_readings_of_the_host_are_joined_not_dropped(limit):
    limit("host_context.MAX_READINGS", 40)
    rise = {"compact_stall": 3, "pgmigrate_success": 40_000}
    report = report_on(stall(S, S) + host(20 * S, (S, rise)), piece=10)
    assert ids(report) == ["host-memory-stalls"]
    assert report.processes[0].longest_stalls[0].host_activity == rise


def test_mappings_past_the_limit_are_noted(limit):
    limit("mappings.MAX_MAPPINGS", 10)
    mappings = [r.Mapping(time_ns=n, pid=PID, address=n << 12, size_bytes=4096) for n in range(20)]
    assert len(limited(report_on(mappings))) == 1


def test_kernels_are_exact_beyond_the_window(limit):
    limit("activity.WINDOW", 2000)
    events = []
    for n in range(9000):
        events += fault(n * 2 * MS + US, BASE) + kernel(n * 2 * MS, MS, "short")
    report = report_on(events, piece=100)
    assert (report.processes[0].kernels[0].faults, limited(report)) == (9000, [])
    report = report_on(events + kernel(0, 19 * S, "long"), piece=100)
    assert 2000 <= report.processes[0].kernels[0].faults < 9000
    assert limited(report) == ["What overlapped the longest kernels is a lower bound"]


def test_culprits_are_found_beyond_the_window(limit):
    limit("samples.WINDOW", 400)
    events = ping_pong(0, 900) + [
        r.Sample(
            time_ns=n * 10 * MS - US, event="page-faults", pid=PID, tid=PID, ip=n % 2, address=BASE
        )
        for n in range(1, 1800)
    ]
    (site,) = report_on(events, piece=50).ranges[0].pulled_back_by
    assert (site.ip, site.count) == (1, 900)


def test_hosts_share_the_memory_for_what_came_before_an_incident(limit):
    limit("incident_context.ALL_RECENT_ROWS", 40)
    events = [event for n in range(50) for event in fault(S + n * MS, BASE)]
    reset = r.ResetStart(time_ns=2 * S, gpu_id=GPU0, sequence=1)
    batches = paired(events, host="node1") + paired([*events, reset], piece=100, host="node2")
    assert "before: at least 10 page faults" in analyse(batches).findings[0].evidence
