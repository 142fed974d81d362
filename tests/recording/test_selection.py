"""Narrowing by time, process and job, through the options that three commands share."""

import itertools
import os
import random
import time

import click
import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

import tracer
from support import exports as made
from support.exports import GPU, MS, START, UNIX, S
from support.recordings import write_batches
from tracer import Batch, InputError, records
from tracer.cli import declare, inputs, messages
from tracer.kfd.pairing import Pairers
from tracer.recording.narrowing import Selector
from tracer.recording.selection import Moment, Selection
from tracer.records.arrays import take


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(messages, "_said", set())
    return tmp_path


@declare.command("read")
def read(files: inputs.FileArguments, window: inputs.WindowOptions, more: inputs.NarrowingOptions):
    with inputs.open_files(files.files, window, more) as opened:
        return list(opened)


def select(options, *traces):
    files = [write_batches(f"{n}.msgpack", each) for n, each in enumerate(traces)]
    return read.main([*files, *options.split()], standalone_mode=False)


def spans(batches, kind=records.Kernel):
    """Each one's host, pid, start and length, the times in seconds."""
    return [
        (batch.header.host, r.pid, (r.time_ns - START) / S, r.duration_ns and r.duration_ns / S)
        for batch in batches
        for r in batch.records(kind)
    ]


def starts(batches):
    return [(host, start) for host, _, start, _ in spans(batches)]


def ticking(host="a", extra=(), **changes):
    """A kernel of pid 1 every 10 s, for 100 s."""
    found = [*(made.kernel(n * 10 * S, S) for n in range(10)), *extra]
    return made.trace(made.in_order(found), made.origin(host, **changes))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--since 70s", [70, 80, 90]),
        ("--until 20", [0, 10]),
        ("--since 0 --until 0.5m", [0, 10, 20]),
        ("--since -25s", [80, 90]),
        ("--since -40s --until -20s", [60, 70]),
        ("--since 60s --until -25s", [60, 70]),
        ("--since 2026-02-25T06:14:40Z", [80, 90]),
        ("--until 2026-02-25T07:13:35+01:00", [0, 10]),
        ("--since 2026-02-25T15:14:40", [80, 90]),
        ("--since 1900-01-01 --until 9000-01-01", list(range(0, 100, 10))),
        ("--since 999999999999d", []),
        ("--until -999999999999d", []),
    ],
)
def test_windows(monkeypatch, options, expected):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        kept = select(options, ticking())
    time.tzset()
    assert [start for _, start in starts(kept)] == expected


def test_the_result_looks_like_a_shorter_trace():
    kept = select("--since 20s --until 50s", ticking())
    (header,) = {batch.header for batch in kept}
    assert (header.start_ns, header.start_unix_ns) == (START + 20 * S, UNIX + 20 * S)
    assert kept[-1].end.time_ns == START + 50 * S


def test_hosts_meet_on_the_wall_clock():
    early, late = ticking("a"), ticking("b", start_unix_ns=UNIX + 80 * S)
    assert starts(select("--until 5s", early, late)) == [("a", 0), ("b", 0)]
    assert starts(select("--since -15s", early, late)) == [("b", 90)]
    window = "--since 2026-02-25T06:14:45Z --until 2026-02-25T06:14:55Z"
    assert starts(select(window, early, late)) == [("a", 90), ("b", 10)]


def test_a_trace_that_ended_before_the_window_is_left_out():
    notice = records.Notice(time_ns=START, topic="kfd", text="long ago")
    old, new = ticking("a", [notice]), ticking("b", start_unix_ns=UNIX + 9999 * S)
    assert {batch.header.host for batch in select("--since -15s", old, new)} == {"b"}


def test_stalls_are_cut_and_other_spans_go_where_they_start():
    found = [
        *made.stall(5 * S, 25 * S, pid=1),
        *made.stall(28 * S, 60 * S, pid=1),
        *made.stall(1 * S, 90 * S, pid=2),
        *made.stall(2 * S, None, pid=3),
        *made.stall(1 * S, 20 * S, pid=4),
        *made.stall(30 * S, 31 * S, pid=4),
        *made.fault(19 * S, 21 * S),
        *made.fault(29 * S, 31 * S),
    ]
    kept = select("--since 20s --until 30s", made.trace(made.in_order(found), made.origin("a")))
    assert spans(kept, records.Stall) == [
        *(("a", 1, 20, 5), ("a", 1, 28, 2)),
        *(("a", 2, 20, 10), ("a", 3, 20, None)),
    ]
    assert spans(kept, records.PageFault) == [("a", 1, 29, 2)]


@hypothesis.given(
    st.lists(st.integers(0, 99), max_size=20), st.lists(st.integers(1, 99), max_size=4, unique=True)
)
def test_adjacent_windows_add_up(times, cuts):
    times = sorted(times)
    pairs = zip(times[::2], times[1::2], strict=False)
    found = [r for pair in pairs for r in (*made.stall(*pair), *made.migration(*pair))]
    pairers = Pairers()
    whole = [paired for batch in made.trace(found) for paired in pairers.feed(batch)]

    def totals(batches):
        stalls = [stall for batch in batches for stall in batch.records(records.Stall)]
        others = sum(len(batch.without([records.Stall])) for batch in batches)
        return sum(stall.duration_ns for stall in stalls), others

    edges, parts = [None, *map(Moment, sorted(cuts)), None], []
    for since, until in itertools.pairwise(edges):
        parts += Selector(Selection(since=since, until=until)).narrow(whole)
    assert totals(parts) == totals(whole)


def test_context_and_nearby_loss_are_kept():
    extra = [
        records.Process(time_ns=START, pid=1, name="first"),
        records.ProcessExit(time_ns=START + 60 * S, pid=1),
        records.Process(time_ns=START + 70 * S, pid=1, name="next holder"),
        *(records.Lost(time_ns=START + n * MS, where=str(n)) for n in (5000, 19_500, 30_500)),
        records.HostActivity(time_ns=START + 32 * S, interval_ns=5 * S, vmstat={"inside": 1}),
        records.HostActivity(time_ns=START + 37 * S, interval_ns=5 * S, vmstat={"outside": 1}),
    ]
    kept = Batch.join(select("--since 20s --until 30s", ticking(extra=extra)))
    assert [process.name for process in kept.records(records.Process)] == ["first"]
    assert [lost.where for lost in kept.records(records.Lost)] == ["19500", "30500"]
    assert [each.vmstat for each in kept.records(records.HostActivity)] == [{"inside": 1}]


def test_around():
    def reset(at):
        return records.ResetStart(time_ns=START + at * S, gpu_id=GPU, sequence=at)

    fault = records.VmFault(time_ns=START + 10 * S, gpu_id=GPU, tid=1, name="app")
    extra = [reset(20), reset(70), fault, *made.stall(40 * S, 60 * S), *made.stall(0, S, pid=2)]
    one, other = ticking("a", extra), ticking("b", [reset(5)], start_unix_ns=UNIX + 50 * S)
    assert starts(select("--around reset --margin 5s", one, other)) == [("a", 70), ("b", 20)]
    assert starts(select("--around vm-fault", one)) == [("a", 0), ("a", 10), ("a", 20)]
    assert starts(select("--around stall --margin 0", one)) == [("a", 40), ("a", 50), ("a", 60)]
    assert spans(select("--around stall --pid 2", one), records.Stall) == [("a", 2, 0, 1)]
    hung = ticking("a", [*made.stall(0, 5 * S), *made.stall(85 * S, None)])
    assert starts(select("--around stall --margin 1s", hung)) == [("a", 90)]
    with pytest.raises(InputError, match="hold no GPU reset"):
        select("--around reset", hung)


def test_pids():
    def host(name):
        everybody = records.ResetStart(time_ns=START, gpu_id=GPU, sequence=1)
        dropped = records.Dropped(time_ns=START, pid=999, count=1)
        found = [made.kernel(0, S, pid=pid) for pid in range(1, 20)]
        return made.trace([*found, everybody, dropped], made.origin(name))

    def pids(options):
        return [span[:2] for span in spans(select(options, host("a"), host("fe80::1")))]

    assert pids("--pid 2") == [("a", 2), ("fe80::1", 2)]
    assert pids("--pid a:2,3 --pid fe80::1:4") == [
        ("a", 2),
        ("a", 3),
        *[("fe80::1", n) for n in (3, 4)],
    ]
    many = ",".join(f"a:{pid}" for pid in range(10, 30))
    assert pids(f"--pid {many}") == [("a", pid) for pid in range(10, 20)]
    kinds = [record.kind for batch in select("--pid 2", host("a")) for record in batch]
    assert kinds == ["kernel", "reset_start", "dropped"]


def test_a_job_has_its_pids_from_their_first_event_until_they_change_hands():
    def process(at, job, pid=1):
        return records.Process(time_ns=START + at * S, pid=pid, job=job)

    extra = [
        *(process(5, "41"), process(15, None), records.ProcessExit(time_ns=START + 25 * S, pid=1)),
        *(process(35, "42"), records.ProcessExit(time_ns=START + 55 * S, pid=1)),
        *(process(65, None), process(0, "42", pid=2), made.kernel(99 * S, S, pid=2)),
    ]
    traces = ticking("a", extra), ticking("b")

    def kept(options):
        return [start for _, start in starts(select(options, *traces))]

    assert kept("--job 41") == [0, 10, 20]
    assert kept("--job 42") == [30, 40, 50, 99]
    assert kept("--job 41 --job 42 --pid 1 --since 20s") == [20, 30, 40, 50]
    with pytest.raises(InputError, match=r"belongs to job 7: choose .* such as 42, 41$"):
        kept("--job 7")
    with pytest.raises(InputError, match="none names a job; try --pid"):
        select("--job 7", ticking())


def test_a_text_log_counts_from_its_first_line(folder):
    lines = (f"b {(50 + n) * S} -{n} @1(1) d298 0\n" for n in range(5))
    (folder / "a.log").write_text("".join(lines))

    def pids(options):
        return [record.pid for batch in select(f"a.log {options}") for record in batch]

    assert pids("--since 1s --until 3s") == [1, 2]
    assert pids("--since -1s") == [3, 4]
    with pytest.raises(InputError, match="no wall-clock time"):
        pids("--since 2026-03-01")


def test_a_selection_that_matches_nothing_says_so(capfd):
    select("--pid 1 --since 20s", ticking())
    assert capfd.readouterr().err == ""
    select("--pid 2", ticking(extra=[records.Lost(time_ns=START, where="driver")]))
    assert "nothing in the inputs matches" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ("--since=", "not a time"),
        ("--since someday", "not a time"),
        ("--since 20261223", "ambiguous: write a date, like 2026-12-23"),
        ("--around resett", "try reset"),
        ("--since 0001-01-01", "not a time"),
        ("--since 5s --until 5s", "must be later"),
        ("--since -5s --until -9s", "must be later"),
        ("--around reset --since 0", "leave out --since"),
        ("--margin 5s", "needs --around"),
        ("--pid a:", "not a pid"),
        ("--pid 99999999999", "not a pid"),
    ],
)
def test_wrong_usage(options, text):
    with pytest.raises(click.UsageError, match=text):
        select(options, ticking())


def test_a_pipe_cannot_be_searched():
    os.mkfifo("pipe")
    with pytest.raises(InputError, match="save it to a file first"):
        select("pipe --since -5s")


@pytest.mark.parametrize("seed", range(5))
def test_take_agrees_with_the_plain_way(seed):
    rng = random.Random(seed)
    batch = Batch(rng.choices([*made.every_kind("a"), *made.every_kind("b", bare=True)], k=60))
    masks = {k: bytes(rng.choices([0, 1], k=table.length)) for k, table in batch.tables.items()}
    arrays = {kind: np.frombuffer(mask, np.bool_) for kind, mask in masks.items()}
    assert list(take(batch, arrays)) == list(batch.where(lambda table: masks[table.kind]))


def at(seconds):
    return START + round(seconds * S)


def kinds_kept(batches, *kinds):
    return [record for batch in batches for record in batch.records(*kinds)]


def bounds(batches):
    """Each trace's host, start and end, in seconds."""
    ended = [batch for batch in batches if batch.end]
    return [
        (b.header.host, (b.header.start_ns - START) / S, (b.end.time_ns - START) / S) for b in ended
    ]


def test_around_a_reset_reaches_from_before_its_start_to_after_its_end():
    which = {"gpu_id": GPU, "sequence": 1}
    reset = [records.ResetStart(time_ns=at(40), **which), records.ResetEnd(time_ns=at(65), **which)]
    kept = select("--around reset --margin 5s", ticking(extra=reset))
    assert bounds(kept) == [("a", 35, pytest.approx(70))]
    assert kinds_kept(kept, records.ResetStart, records.ResetEnd) == reset


def test_around_takes_an_incident_of_the_kernel_log_or_a_time():
    text = "amdgpu 0000:03:00.0: amdgpu: ring gfx_0.0.0 timeout, signaled seq=5, emitted seq=7"
    trace = ticking(extra=[records.KernelLog(time_ns=at(41), text=text)])
    for what in "ring-timeout", "incident", "41s", "-59s", "2026-02-25T06:14:01Z", "06:14:01Z":
        assert starts(select(f"--around {what} --margin 2s", trace)) == [("a", 40)], what


def test_a_window_has_only_the_retries_inside_it():
    retry = {"pid": 1, "gpu_id": GPU, "rescheduled": True}
    evict, restore = made.stall(0, 100 * S)
    found = [evict, *(records.QueueRestore(time_ns=at(n), **retry) for n in range(1, 100)), restore]
    whole, unfinished = (made.trace(each, made.origin("a")) for each in (found, found[:-1]))
    for trace in whole, unfinished:
        for window, retries in ("--since 50 --until 52", 2), ("--until 3", 2), ("--since 90", 10):
            (stall,) = kinds_kept(select(window, trace), records.Stall)
            assert stall.retries == retries


def test_a_stall_that_began_earlier_brings_its_cause():
    def cause(seconds, name):
        return records.StallCause(time_ns=at(seconds), pid=1, cause=name)

    found = [cause(1, "fork"), *made.stall(S, 2 * S), cause(9.9, "madvise")]
    found += [*made.stall(10 * S, 50 * S), cause(15, "compaction")]
    kept = select("--since 20s --until 30s", made.trace(made.in_order(found), made.origin("a")))
    assert kinds_kept(kept, records.StallCause) == [cause(20, "madvise")]


def test_only_the_processes_alive_in_the_window_are_kept():
    def life(pid, first, last):
        return [
            records.Process(time_ns=at(first), pid=pid, start_ns=at(first)),
            records.Mapping(time_ns=at(first), pid=pid, address=0, size_bytes=1),
            records.ProcessExit(time_ns=at(last), pid=pid),
        ]

    found = [r for n in range(2000) for r in life(100 + n, n / 20, n / 20 + 0.04)]
    late = records.Process(time_ns=at(51.5), pid=2, start_ns=at(50.9))
    trace = made.trace(made.in_order([*found, *life(1, 0, 99), late]), made.origin("a"))
    kept = select("--since 50s --until 51s", trace)
    alive = [1, *range(1100, 1120)]
    assert [each.pid for each in kinds_kept(kept, records.Process)] == [*alive, 2]
    assert [each.pid for each in kinds_kept(kept, records.Mapping)] == alive


def test_a_job_keeps_only_its_hosts_and_its_lifetime():
    def reset(seconds):
        return records.ResetStart(time_ns=at(seconds), gpu_id=GPU, sequence=seconds)

    job = records.Process(time_ns=at(21), pid=1, job="9001", start_ns=at(20))
    extra = [job, records.ProcessExit(time_ns=at(45), pid=1), reset(5), reset(30), reset(80)]
    traces = ticking("a", extra), ticking("b", [reset(31)])
    kept = select("--job 9001", *traces)
    assert bounds(kept) == [("a", 20, pytest.approx(45))]
    assert kinds_kept(kept, records.ResetStart) == [reset(30)]
    assert starts(select("--job 9001 --around reset --margin 1s", *traces)) == [("a", 30)]
    assert starts(select("--job 9001 --since -6s", *traces)) == [("a", 40)]


def test_a_vm_fault_belongs_to_its_threads_process():
    faults = [records.VmFault(time_ns=at(tid), gpu_id=GPU, tid=tid, name="x") for tid in (1, 2, 3)]
    trace = ticking(extra=[*faults, records.TaskName(time_ns=at(4), pid=1, tid=3, name="x")])
    assert [each.tid for each in kinds_kept(select("--pid 1", trace), records.VmFault)] == [1, 3]
    with pytest.raises(InputError, match="hold no VM fault"):
        select("--pid 5 --around vm-fault", trace)


def test_a_pid_may_be_the_one_inside_a_container(capfd):
    inside = {500: 7, 501: 1, 502: 1, 503: 500}
    found = [made.kernel(0, S, pid=pid) for pid in inside]
    found += [records.Process(time_ns=at(1), pid=p, namespace_pid=n) for p, n in inside.items()]

    def pids(options):
        return [span[1] for span in spans(select(options, made.trace(found, made.origin("a"))))]

    assert pids("--pid 7") == pids("--pid 500") == [500]
    assert capfd.readouterr().err == ""
    assert pids("--pid 1") == [501, 502]
    assert "2 processes on a had pid 1 inside a container" in capfd.readouterr().err


def test_hosts(capfd):
    traces = ticking("node1.cluster"), ticking("node10"), ticking("node2")
    assert {host for host, _ in starts(select("--host NODE1", *traces))} == {"node1.cluster"}
    assert {host for host, _ in starts(select("--host node2,node3", *traces))} == {"node2"}
    assert "nothing in the inputs is from host node3" in capfd.readouterr().err
    with pytest.raises(InputError, match=r"host node3: choose .* such as node1\.cluster, node10"):
        select("--host node3", *traces)


def test_a_time_of_day_is_settled_by_the_inputs():
    assert [s for _, s in starts(select("--since 06:14Z --until 06:14:20.5Z", ticking()))] == [
        *(40, 50, 60)
    ]
    assert len(starts(select("--since 04:30Z", ticking()))) == 10
    night = made.trace([made.kernel(20 * 3600 * S, S)], made.origin("a"), at(22 * 3600))
    assert len(starts(select("--since 23:00Z --until 03:00Z", night))) == 1
    week = made.trace([], made.origin("a"), at(7 * 86400))
    with pytest.raises(InputError, match="span it 7 times: add the date, as in 2026-03-0"):
        select("--since 04:30Z", week)


def test_the_library_narrows_as_the_commands_do():
    options = select("--since 20s --until -25s --pid a:1", ticking())
    with tracer.read("0.msgpack", since=20, until="-25s", pids=["a:1"]) as recording:
        assert spans(recording.batches()) == spans(options) != []
    with pytest.raises(ValueError, match="must be later"):
        tracer.read("0.msgpack", since=5, until=4)
