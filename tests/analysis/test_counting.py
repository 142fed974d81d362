"""What counts as a stall, and overlapping traces counted once, in the report and in live views."""

import pytest

import tracer
from support.recordings import GPU0, GPU1, header, write
from support.report import (
    BASE,
    MIB,
    MS,
    PID,
    S,
    fault,
    host,
    ids,
    in_order,
    move,
    paired,
    ping_pong,
    process,
    stall,
)
from tracer import Batch
from tracer import records as r
from tracer.analysis import Live, analyse, process_stalls
from tracer.analysis.processes import Processes
from tracer.records.overlap import Overlaps


def stalls(*traces):
    """The one process's stalls and their time, on which the three ways of counting must agree."""
    batches = [batch for trace in traces for batch in trace]
    live, table, rows = Live(), process_stalls.ProcessStalls(), []
    for batch in batches:
        live.add(batch)
        rows += table.add(batch)
    rows += table.finish()
    (reported,), (running,) = analyse(batches).processes, live.snapshot().processes
    found = reported.stalls, reported.stalled_ns
    assert (running.totals.stalls, running.totals.stalled_ns) == found
    assert (len(rows), sum(row.duration_ns or 0 for row in rows)) == found
    return found


def gone(time_ns):
    return [r.ProcessExit(time_ns=time_ns, pid=PID)]


def lost(time_ns, gpu_id=None):
    return [r.Lost(time_ns=time_ns, where="driver", gpu_id=gpu_id)]


def retries(first_ns, count):
    return [
        r.QueueRestore(time_ns=first_ns + n * 50 * MS, pid=PID, gpu_id=gpu_id, rescheduled=True)
        for n in range(count)
        for gpu_id in (GPU0, GPU1)
    ]


def restored(time_ns):
    return [r.QueueRestore(time_ns=time_ns, pid=PID, gpu_id=gpu_id) for gpu_id in (GPU0, GPU1)]


@pytest.mark.parametrize("piece", [1, 1000])
@pytest.mark.parametrize(
    ("events", "expected"),
    [
        (stall(S, 2 * S) + lost(2 * S, GPU0), (1, 2 * S - 1000)),
        (stall(S, 2 * S) + lost(2 * S, GPU1), (1, 2 * S)),
        (stall(S, None) + lost(2 * S), (1, 0)),
        (stall(S, None) + lost(2 * S) + stall(3 * S, S), (2, S)),
        (stall(S, None) + gone(3 * S), (0, 0)),
        (stall(S, None, retries=1) + gone(3 * S), (1, 2 * S)),
        (stall(S, None, "ttm") + gone(3 * S), (1, 2 * S)),
        (stall(S, None) + gone(16 * S), (1, 15 * S)),
        (stall(S, None), (1, 19 * S)),
        (retries(S, 3), (1, 19 * S)),
        (retries(S, 3) + restored(4 * S) + stall(6 * S, S), (2, 4 * S)),
        (retries(S, 3) + gone(4 * S), (1, 3 * S)),
        (retries(S, 3) + lost(4 * S), (1, 100 * MS)),
        (process() + restored(S) + retries(2 * S, 3), (0, 0)),
    ],
    ids=[
        "the first GPU lost its end",
        "the second GPU lost its end",
        "both lost its end",
        "another follows",
        "an exit",
        "killed while the driver tried",
        "an exit does not evict by ttm",
        "too long for an exit",
        "stuck with no retry",
        "begun before the trace",
        "and restored",
        "and killed",
        "and its end may be lost",
        "a retry after a restore",
    ],
)
def test_what_counts(events, expected, piece):
    assert stalls(paired(events, piece=piece)) == expected


def test_in_a_log_an_eviction_with_no_retry_and_no_end_is_an_exit():
    assert stalls(paired(stall(S, 2 * S) + stall(5 * S, None), target="log")) == (1, 2 * S)


def test_a_stall_from_before_the_trace_has_its_retries_and_the_hosts_part():
    report = analyse(paired(retries(S, 199) + host(20 * S, (2 * S, {"pswpout": 9000}))))
    assert (report.processes[0].retries, report.lower_bounds) == (199, True)
    assert "pswpout +9,000" in report.findings[0].evidence


@pytest.mark.parametrize("order", [1, -1])
def test_a_stall_that_one_trace_saw_begin_and_another_saw_whole(order):
    short = paired(stall(S, None, retries=2), end=3 * S)
    traces = [short, paired(stall(S, 5 * S, retries=2))][::order]
    assert stalls(*traces) == (1, 5 * S)
    (found,) = analyse(traces[0] + traces[1]).processes
    assert (found.longest_stalls[0].outcome, found.retries) == ("complete", 2)


def test_a_stall_that_a_trace_left_open_does_not_grow_in_the_next():
    live = Live()
    for batch in paired(stall(S, None), end=3 * S) + paired([], start_ns=9 * S):
        live.add(batch)
    totals = live.snapshot().processes[0].totals
    assert (totals.stalled_ns, totals.stopped_ns) == (2 * S, None)


def test_eight_ranks_see_one_reset_and_one_compaction():
    def rank(number):
        delay = number * 7 * MS  # each has its own moments for reading the host and the reset
        events = [r.ResetStart(time_ns=5 * S + delay, gpu_id=GPU0, sequence=1)]
        for end in range(100 * MS + delay, 10 * S, 100 * MS):
            vmstat = {"compact_stall": 10} if end - 100 * MS < 3 * S <= end else {}
            events.append(r.HostActivity(time_ns=end, interval_ns=100 * MS, vmstat=vmstat))
        events += fault(S, BASE, pid=number + 1)
        return paired(events, start_ns=delay, end=10 * S, piece=10)

    traces = [rank(number) for number in range(8)]
    one_by_one = [batch for trace in traces for batch in trace]
    in_turns = [trace[n] for n in range(20) for trace in traces if n < len(trace)]
    for batches in one_by_one, in_turns:
        report = analyse(batches)
        assert (report.hosts[0].resets, report.hosts[0].host_activity) == (1, {"compact_stall": 10})
        assert [found.faults for found in report.processes] == [1] * 8


def test_a_jobs_file_beside_the_nodes_doubles_nothing():
    events = process(start_ns=S) + ping_pong(2 * S, 5) + stall(4 * S, S)
    events += [r.ProcessCounters(time_ns=9 * S, pid=PID, gpu_id=GPU0, evicted_ms=1000)]
    events += [r.Counter(time_ns=9 * S, name="cycles", value=50, delta=50)]
    report = analyse(paired(events) + paired(events, start_ns=S, end=10 * S))
    assert report == analyse(paired(events))
    assert (report.processes[0].bytes_to_gpu, report.processes[0].driver.agrees) == (10 * MIB, True)
    assert "ping-pong" not in ids(report)


def test_another_boot_or_host_is_not_an_overlap():
    overlaps, events = Overlaps(), fault(S, BASE)
    headers = header(), header(boot_id="again"), header(host="node2"), header(host=None), header()
    assert [len(overlaps.filter(Batch(events, header=each))) for each in headers] == [2, 2, 2, 2, 0]


@pytest.mark.parametrize("pids", [(1, 2), (1, 2**22)])
def test_large_tables_are_shared_out_like_small_ones(pids):
    def trace(first, last):
        events = [
            event
            for n in range(first, last)
            for pid in pids
            for event in fault(n * 2 * MS, BASE, pid=pid) + stall(n * 2 * MS, MS, pid=pid)
        ]
        return paired(events)

    report = analyse(trace(300, 900) + trace(0, 1200))
    assert [(found.faults, found.stalls) for found in report.processes] == [(1200, 1200)] * 2


def test_sizes_near_the_limit_give_no_negative_total():
    events = [
        event
        for n in range(20)
        for to in ("gpu", "host")
        for event in move(n * S + (to == "host") * 9 * MS, 0, 2**63 - 4096, "pagefault_cpu", to=to)
    ]
    report = analyse(paired(events))
    (found,) = report.processes
    assert min(found.bytes_to_gpu, found.bytes_to_host) >= 2**60
    assert all(
        min(hot.bytes_to_gpu, hot.bytes_to_host, hot.duration_ns) >= 0 for hot in report.ranges
    )


def test_a_table_of_stalls_that_is_full_lets_the_old_ones_go(monkeypatch):
    monkeypatch.setattr(process_stalls, "MAX_HELD", 8)
    events = [event for n in range(100) for event in stall(n * 30 * S, S)]
    table = process_stalls.ProcessStalls()
    early = [row for batch in paired(events, piece=3, end=3000 * S) for row in table.add(batch)]
    assert len(early) >= 92
    assert [row.gpu_ids for row in early + table.finish()] == [(GPU1, GPU0)] * 100


def test_analyse_takes_a_recording_and_says_when_it_was_damaged(tmp_path):
    path = write(tmp_path / "a.msgpack", in_order(ping_pong(S, 300)))
    with tracer.read(path, path) as recording:
        report = analyse(recording)
    assert (report.complete, report.processes[0].faults) == (True, 300)
    damaged = bytearray(path.read_bytes())
    damaged[len(damaged) // 2] ^= 0xFF
    path.write_bytes(damaged)
    with tracer.read(path) as recording:
        report = analyse(recording)
    assert (report.complete, report.lower_bounds) == (False, True)


def test_a_process_in_a_container_is_listed_once():
    inside = {"namespace_pid": 57, "cgroup": "/docker/ab", "start_ns": 5}
    for first, second in (57, PID), (PID, 57):
        events = process(pid=first, **inside) + process(pid=second, time_ns=2 * S, **inside)
        assert stalls(paired(events + stall(S, S, pid=second))) == (1, S)


def test_a_later_description_with_less_in_it_erases_nothing():
    known = Processes()
    events = process(job="9001", rank=3) + process("other tool", time_ns=S, start_ns=None)
    batch = Batch(events, header=header())
    known.add(batch)
    life = known.of(batch.header, PID, 2 * S)
    assert (life.name, life.job, life.rank, len(known.lives)) == ("python", "9001", 3, 1)


def test_a_bounded_table_of_processes_forgets_the_exited_first():
    known, origin = Processes(max_processes=8), header()
    known.add(Batch(process(pid=1), header=origin))
    for pid in range(2, 100):
        known.add(Batch([*process(pid=pid), r.ProcessExit(time_ns=S, pid=pid)], header=origin))
    assert len(known.lives) + known.forgotten == 99
    assert len(known.lives) <= 9
    assert known.of(origin, 1, S).name == "python"
