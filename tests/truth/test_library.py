"""The report, the running totals and the table of stalls, against histories with a known truth."""

from collections import Counter

import pytest

import tracer
from support import histories
from support.histories import SEEDS, SLOTS, S
from tracer.analysis import Live, analyse, check
from tracer.analysis.process_stalls import ProcessStalls


@pytest.fixture(scope="module", params=["file by file", "in time order"])
def batches(request, history):
    with tracer.read(*history.paths, in_time_order=request.param == "in time order") as recording:
        return list(recording.batches())


def paging(totals):
    return totals.faults, totals.bytes_to_gpu, totals.bytes_to_host


def unmeasured(process):
    return sum(stall.duration_ns is None for stall in process.stalls)


def test_the_histories_have_every_difficulty(tmp_path):
    made = [histories.make(seed, tmp_path) for seed in SEEDS]
    assert histories.difficulties(made) == histories.DIFFICULTIES


def test_the_report(history, batches):
    report = analyse(batches)
    found = {process.name: process for process in report.processes}
    assert found.keys() == {process.name for process in history.processes}
    for true in history.processes:
        ours = found[true.name]
        assert (ours.host, ours.pid, ours.job, ours.rank) == (
            true.host,
            true.pid,
            true.job,
            true.rank,
        )
        assert (ours.stalls, ours.stalled_ns) == (len(true.stalls), true.stalled_ns)
        assert ours.unmeasured_stalls == unmeasured(true)
        assert ours.retries == sum(stall.retries for stall in true.stalls)
        assert paging(ours) == paging(true)
        assert (ours.observed_ns, ours.exited) == (true.observed_ns, true.exits)
        assert {total.cause: total.stalled_ns for total in ours.causes} == true.by_cause
    hosts = {host.host: host for host in report.hosts}
    for true in history.hosts:
        ours = hosts[true.name]
        assert (ours.resets, ours.vm_faults) == (true.resets.total(), true.vm_faults)
        assert ours.duration_ns == (SLOTS - true.first_held) * S
        assert ours.host_activity.get("compact_stall", 0) == true.compactions
    assert report.complete
    assert report.lower_bounds == any(host.has_loss for host in history.hosts)
    assert report.blind_spots == ()
    worst_ns = max(process.stalled_ns for process in history.processes)
    over, within = check(report, f"stalled_ns>{worst_ns - 1}", f"stalled_ns>{worst_ns}")
    assert (over.outcome, within.outcome) == ("failed", "passed")


@pytest.mark.parametrize("by", ["job", "host"])
def test_the_groups(history, batches, by):
    stalls, times = Counter(), Counter()
    for process in history.processes:
        stalls[getattr(process, by)] += len(process.stalls)
        times[getattr(process, by)] += process.stalled_ns
    groups = [group for group in analyse(batches, by=by).groups if group.key is not None]
    assert {group.key: (group.stalls, group.stalled_ns) for group in groups} == {
        key: (stalls[key], times[key]) for key in stalls
    }
    assert all(sum(group.causes.values()) == group.stalled_ns for group in groups)
    assert groups[0].stalled_ns == max(times.values())


def test_the_running_totals(history, batches):
    counts = []
    live = Live(on_count=counts.append)
    for batch in batches:
        live.add(batch)
    snapshot = live.snapshot()
    found = {process.name: process for process in snapshot.processes}
    assert found.keys() == {process.name for process in history.processes}
    for true in history.processes:
        ours = found[true.name]
        assert (ours.totals.stalls, ours.totals.stalled_ns) == (len(true.stalls), true.stalled_ns)
        assert ours.totals.unmeasured_stalls == unmeasured(true)
        assert paging(ours.totals) == paging(true)
        assert {
            name: share.stalled_ns for name, share in ours.causes.items() if share.stalled_ns
        } == true.by_cause
        is_stopped = bool(true.stalls) and true.stalls[-1].outcome == "open"
        assert (ours.totals.stopped_ns is not None) == is_stopped
        rises = Counter()
        for count in counts:
            if count.life is ours.life:
                rises[count.figure] += count.amount
        assert (rises["process_stalls"], rises["process_stalled_ns"]) == (
            len(true.stalls),
            true.stalled_ns,
        )
        assert (rises["faults"], rises["bytes_to_gpu"], rises["bytes_to_host"]) == paging(true)
    hosts = {host.header.host: host for host in snapshot.hosts}
    for true in history.hosts:
        ours = hosts[true.name]
        assert (ours.resets, ours.vm_faults) == (true.resets.total(), true.vm_faults)
        gpus = [gpu for gpu in snapshot.gpus if gpu.header.host == true.name]
        assert Counter({gpu.gpu_id: gpu.resets for gpu in gpus}) == true.resets


def test_the_table_of_stalls(history, batches):
    table = ProcessStalls()
    rows = [row for batch in batches for row in table.add(batch)] + table.finish()
    for true in history.processes:
        ours = [
            histories.TrueStall(
                row.time_ns,
                row.duration_ns,
                row.retries,
                row.cause and row.cause.cause,
                row.outcome,
            )
            for row in rows
            if row.life.name == true.name
        ]
        assert ours == true.stalls
    assert len(rows) == sum(len(process.stalls) for process in history.processes)
