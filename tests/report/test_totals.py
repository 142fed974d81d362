"""The figures, against values worked out by hand or by brute force."""

import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.recordings import GPU0, GPU1
from support.report import (
    BASE,
    KIB,
    MIB,
    MS,
    PID,
    US,
    S,
    fault,
    host,
    kernel,
    move,
    paired,
    ping_pong,
    process,
    report_on,
    stall,
    troubled,
)
from tracer import records as r
from tracer.analysis import Analysis, Live, analyse


def only(events, **options):
    (found,) = report_on(events, **options).processes
    return found


def test_what_every_gpu_reports_is_one_stall():
    found = only(stall(S, 8 * S, retries=3, gpus=range(1, 9)))
    assert (found.stalls, found.stalled_ns, found.longest_stall_ns) == (1, 8 * S, 8 * S)
    assert found.retries == 3


def test_a_stall_of_no_length_inside_another_is_not_a_second():
    found = only(stall(71, 4, gpus=[GPU0]) + stall(72, 0, gpus=[GPU1]) + stall(80, 0, gpus=[GPU1]))
    assert (found.stalls, found.stalled_ns) == (2, 4)


def test_an_open_stall_lasts_to_the_end_and_an_exit_ends_one():
    assert only(stall(15 * S, None)).stalled_ns == 5 * S
    found = only([*stall(15 * S, None, retries=1), r.ProcessExit(time_ns=16 * S, pid=PID)])
    assert (found.stalled_ns, found.longest_stalls[0].outcome) == (S, "exited")
    # The driver's last line may come after we have seen the exit.
    late = only([r.ProcessExit(time_ns=15 * S, pid=PID), *stall(15 * S + MS, None)])
    assert late.stalled_ns == 0


def test_a_stall_whose_end_was_lost_has_no_length():
    report = report_on([*stall(S, None), r.Lost(time_ns=2 * S, where="driver")])
    (found,) = report.processes
    assert (found.stalls, found.unmeasured_stalls, found.longest_stall_ns) == (1, 1, None)
    assert report.lower_bounds
    assert "the end of 1 stall was lost" in report.summary


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(1, 2), st.integers(1, 3), st.integers(0, 9), st.integers(1, 20)))
)
def test_report_and_live_agree_with_brute_force(drawn):
    events, clocks, stopped, joined = [], {}, {}, {}
    for pid, gpu_id, gap, length in drawn:
        start = clocks.get((pid, gpu_id), 0) + gap
        clocks[pid, gpu_id] = start + length
        events += stall(start, length, pid=pid, gpus=[gpu_id])
        stopped.setdefault(pid, set()).update(range(start, start + length))
        joined.setdefault(pid, set()).update(range(start + 1, start + length))
    expected = {pid: (len(ticks - joined[pid]), len(ticks)) for pid, ticks in stopped.items()}
    live, batches = Live(), paired(events, piece=3)
    for batch in batches:
        live.add(batch)
    assert {p.pid: (p.stalls, p.stalled_ns) for p in analyse(batches).processes} == expected
    assert {
        p.pid: (p.totals.stalls, p.totals.stalled_ns) for p in live.snapshot().processes
    } == expected


def test_the_longest_stalls_say_what_the_host_did_meanwhile():
    busy = (
        (4 * S, {"pgsteal_direct": 5, "pgsteal_kswapd": 7, "pgsteal_anon": 12}),
        (9 * S, {"pswpin": 1}),
    )
    events = stall(4 * S, S) + stall(7 * S, S // 2) + stall(15 * S, MS) + host(10 * S, *busy)
    assert [s.host_activity for s in only(events).longest_stalls] == [{"pgsteal": 12}, {}, None]


def test_percentiles_are_right_to_three_digits():
    lengths = [round(random.Random(n).lognormvariate(11.5, 1)) for n in range(5000)]
    events = [e for n, length in enumerate(lengths) for e in fault(n * MS, n << 12, length)]
    found = only(events + fault(19 * S, BASE)[:1])
    latency, ranked = found.fault_latency, sorted(lengths)
    assert (found.faults, latency.max_ns, latency.total_ns) == (5001, ranked[-1], sum(lengths))
    for share in 50, 90, 99:
        exact = ranked[math.ceil(len(ranked) * share / 100) - 1]
        assert f"{getattr(latency, f'p{share}_ns'):.3g}" == f"{exact:.3g}"


def test_migrations_go_by_direction_and_trigger():
    events = move(S, BASE, 8 * MIB, "prefetch", to="gpu", length=2 * MS)
    events += move(2 * S, BASE, 4 * MIB, "prefetch", to="gpu", error=-12)
    events += move(3 * S, BASE, 2 * MIB, "prefetch", to="gpu", length=None)
    events += move(4 * S, BASE, MIB, "unknown_9", to="host", error=None)
    found = only(events)
    there, back = found.migrations
    assert (found.bytes_to_gpu, found.bytes_to_host) == (14 * MIB, MIB)
    assert (there.count, there.failed, there.unfinished, there.duration_ns) == (3, 1, 1, 3 * MS)
    assert there.bytes_per_second == 4000 * MIB
    assert (back.direction, back.trigger, back.failed) == ("to_host", "unknown_9", 0)


def test_a_page_that_bounces_inside_a_large_range_is_found():
    events = [r.Mapping(time_ns=0, pid=PID, address=BASE, size_bytes=100 * MIB, path="[heap]")]
    for time_ns in range(S, 3 * S, 100 * MS):
        events += move(time_ns, BASE, 100 * MIB, "prefetch", to="gpu")
        events += move(time_ns + 50 * MS, BASE + MIB, 4 * KIB, "pagefault_cpu", to="host")
    hot = report_on(events).ranges[0]
    assert (hot.address, hot.size_bytes, hot.round_trips) == (BASE + MIB, 4 * KIB, 20)
    assert (hot.bytes_to_gpu, hot.bytes_to_host, hot.mapping) == (80 * KIB, 80 * KIB, "[heap]")


def test_neighbours_are_one_range_unless_their_mappings_differ():
    events = [e for n in range(4) for e in ping_pong(S, 10 + n % 2, address=BASE + n * 2 * MIB)]
    assert [(h.size_bytes, h.round_trips, h.faults) for h in report_on(events).ranges] == [
        (8 * MIB, 11, 42)
    ]
    events += [
        r.Mapping(time_ns=0, pid=PID, address=BASE, size_bytes=4 * MIB, path="/old"),
        r.Mapping(time_ns=S // 2, pid=PID, address=BASE, size_bytes=4 * MIB, path="/weights"),
        r.Mapping(time_ns=9 * S, pid=PID, address=BASE, size_bytes=4 * MIB, path="/later"),
        r.Mapping(time_ns=9 * S, pid=PID, address=BASE + 4 * MIB, size_bytes=4 * MIB),
    ]
    assert {hot.mapping for hot in report_on(events).ranges} == {"/weights", "[anonymous]"}


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(st.integers(0, 7), st.integers(1, 4), st.booleans()), min_size=1, max_size=30
    )
)
def test_ranges_account_for_every_byte(drawn):
    events, moved = [], {True: 0, False: 0}
    for step, (page, pages, inward) in enumerate(drawn):
        events += move(
            step * S // 4, page << 12, pages << 12, "prefetch", to="gpu" if inward else "host"
        )
        moved[inward] += pages << 12
    ranges = report_on(events).ranges
    assert sum(hot.bytes_to_gpu for hot in ranges) == moved[True]
    assert sum(hot.bytes_to_host for hot in ranges) == moved[False]


def test_the_culprit_is_the_access_before_the_migration_not_the_commonest():
    def sample(time_ns, ip, address):
        return r.Sample(
            time_ns=time_ns, event="page-faults", pid=PID, tid=PID, ip=ip, address=address
        )

    events = ping_pong(S, 10) + [sample(n * US, 0x1000, BASE + n * 4096) for n in range(512)]
    for time_ns in range(S + 10 * MS, S + 200 * MS, 20 * MS):
        events += [sample(time_ns - 9 * US, 0x2000, BASE + 64), sample(time_ns - US, 0x3000, 4096)]
    report = report_on(events)
    assert [(site.ip, site.count) for site in report.ranges[0].pulled_back_by] == [(0x2000, 10)]
    (samples,) = report.hosts[0].samples
    assert (samples.count, samples.sites[0].ip) == (532, 0x1000)


def test_kernels_get_what_overlapped_them():
    events = (
        kernel(S, S, "a")
        + kernel(5 * S, 2 * S, "a", dispatch_id=2)
        + kernel(3 * S, S, "b", dispatch_id=3)
    )
    events += kernel(19 * S, None, "hung", dispatch_id=4)
    events += fault(S - 50 * US, BASE) + fault(1500 * MS, BASE) + fault(2 * S, BASE)
    events += fault(3500 * MS, BASE, gpu_id=GPU1) + fault(3500 * MS, BASE, pid=7)
    events += move(3 * S, BASE, MIB, "prefetch", to="gpu") + stall(6 * S, 3 * S)
    events += [
        r.DispatchCounters(
            time_ns=0,
            pid=PID,
            dispatch_id=n,
            name="aab"[n - 1],
            duration_ns=1,
            counters={"SQ_WAVES": n},
        )
        for n in (1, 2, 3)
    ]
    found = report_on(events).processes[0]
    assert [
        (
            k.name,
            k.count,
            k.total_ns,
            k.unfinished,
            k.faults,
            k.migrated_bytes,
            k.stalled_ns,
            k.counters,
        )
        for k in found.kernels
    ] == [
        ("a", 2, 3 * S, 0, 2, 0, S, {"SQ_WAVES": 3}),
        ("b", 1, S, 0, 0, MIB, 0, {"SQ_WAVES": 3}),
        ("hung", 1, 0, 1, 0, 0, 0, {}),
    ]
    assert found.longest_stalls[0].kernel == "a"


def test_api_calls_and_copies():
    common = {"time_ns": S, "pid": PID, "tid": 1, "outcome": "complete"}
    events = [r.ApiCall(name="hipMalloc", duration_ns=n, **common) for n in (5, 7)]
    routes = {(0, GPU0): 5, (GPU0, 0): 4, (GPU0, GPU1): 3, (0, 0): 2, (None, 0): 1}
    events += [
        r.Copy(src_gpu_id=source, dst_gpu_id=target, size_bytes=size, duration_ns=S, **common)
        for (source, target), size in routes.items()
    ]
    found = only(events)
    assert [(c.name, c.count, c.total_ns, c.longest_ns) for c in found.api_calls] == [
        ("hipMalloc", 2, 12, 7)
    ]
    assert [(c.direction, c.bytes_per_second) for c in found.copies] == [
        ("to_gpu", 5),
        ("to_host", 4),
        ("gpu_to_gpu", 3),
        ("host_to_host", 2),
        ("unknown", 1),
    ]


def test_counters_are_scaled_and_one_that_never_ran_is_unknown():
    events = [
        r.Counter(
            time_ns=n * S, name="cycles", value=100 * n, delta=100, enabled_ns=4 * n, running_ns=n
        )
        for n in (1, 2, 3)
    ]
    events += [r.Counter(time_ns=S, name="starved", value=None, enabled_ns=9, running_ns=0)]
    cycles, starved = report_on(events).hosts[0].counters
    assert (cycles.total, cycles.running_share, starved.total) == (1200, 0.25, None)
    assert report_on(events[1:]).hosts[0].counters[1].total == 800


REUSES = {
    "exit": [r.ProcessExit(time_ns=5 * S, pid=PID)],
    "another start": process("a") + process("b", time_ns=9 * S, start_ns=6 * S),
    "the driver's word": [
        r.ProcessEnd(time_ns=7 * S - MS, gpu_id=GPU0, tid=PID, name="a"),
        r.ProcessStart(time_ns=7 * S, gpu_id=GPU0, tid=PID, name="b"),
    ],
}


@pytest.mark.parametrize("how", REUSES)
def test_a_reused_pid_is_two_processes(how):
    events = stall(S, 2 * S) + fault(S, BASE) + REUSES[how] + stall(7 * S, S) + fault(7 * S, BASE)
    live = Live()
    for batch in paired(events):
        live.add(batch)
    expected = [(2 * S, 1), (S, 1)]
    assert [(p.stalled_ns, p.faults) for p in report_on(events).processes] == expected
    assert [(p.totals.stalled_ns, p.totals.faults) for p in live.snapshot().processes] == expected


def test_a_new_name_is_not_a_new_process():
    events = process("sh") + stall(S, S) + process("python", time_ns=3 * S) + stall(4 * S, S)
    assert (only(events).name, only(events).stalls) == ("python", 2)


def test_traces_merge_by_host_boot_and_process():
    def trace(start, started=0, **fields):
        events = process(time_ns=start, start_ns=started) + stall(start + S, S)
        return paired(events, start_ns=start, end=start + 10 * S, **fields)

    def merged(*traces):
        report = analyse(batch for batches in traces for batch in batches)
        return [(p.host, p.stalled_ns // S, p.observed_ns // S) for p in report.processes]

    assert merged(trace(0), trace(0, host="node2")) == [("node1", 1, 10), ("node2", 1, 10)]
    assert merged(trace(0), trace(0, boot_id="again")) == [("node1", 1, 10)] * 2
    assert merged(trace(100 * S), trace(0)) == [("node1", 2, 20)]
    assert [row[1] for row in merged(trace(100 * S, 50 * S), trace(0))] == [1, 1]


@pytest.mark.parametrize("piece", [1, 7, 300])
def test_the_result_does_not_depend_on_the_batches_or_on_earlier_reports(piece, monkeypatch):
    expected = report_on(troubled())
    monkeypatch.setattr("tracer.analysis.totals.state.CHUNK", 200)
    analysis = Analysis()
    for number, batch in enumerate(paired(troubled(), piece=piece)):
        analysis.add(batch)
        if number % 400 == 2:
            analysis.report()
    assert analysis.report() == expected
