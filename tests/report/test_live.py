import subprocess
import sys

from support.recordings import GPU0, GPU1
from support.report import BASE, MIB, MS, PID, S, fault, paired, ping_pong, process, stall
from tracer import records as r
from tracer.analysis import Live


def snapshot(events, now=None, piece=1000, **options):
    live = Live(**options)
    for batch in paired(events, end=None, piece=piece):
        live.add(batch)
    return live.snapshot(now=now and (lambda header: now))


def test_a_stall_shows_while_it_lasts():
    found = snapshot(process() + stall(S, S) + stall(5 * S, None, "ttm", retries=2), now=8 * S)
    (ours,) = found.processes
    assert (ours.name, ours.totals.stalls, ours.totals.stalled_ns) == ("python", 2, 4 * S)
    assert (ours.totals.stopped_since_ns, ours.totals.stopped_ns) == (5 * S, 3 * S)
    assert ours.totals.triggers == ("ttm",)
    assert [gpu.totals.stopped_ns is not None for gpu in found.gpus] == [True, True]


def test_a_restore_an_exit_or_a_loss_ends_stopped_now():
    nested = stall(S, 3 * S) + stall(2 * S, S, "svm")
    lost = [*stall(S, None), r.Lost(time_ns=2 * S, where="driver")]
    for events in nested, lost, [*stall(S, None), r.ProcessExit(time_ns=2 * S, pid=PID)]:
        for piece in 1, 1000:
            assert snapshot(events, 9 * S, piece).processes[0].totals.stopped_ns is None
    assert snapshot(nested[:1] + nested[4:6], 9 * S).processes[0].totals.stopped_ns == 8 * S
    assert snapshot(lost).losses == 1


def test_totals_by_process_and_gpu():
    events = ping_pong(S, 3) + fault(S, BASE, pid=7, gpu_id=GPU1)
    found = snapshot([*events, r.VmFault(time_ns=S, gpu_id=GPU1, tid=7, name="x")])
    ours = next(p for p in found.processes if p.pid == PID)
    assert (ours.totals.faults, ours.totals.bytes_to_gpu, ours.totals.bytes_to_host) == (
        3,
        6 * MIB,
        6 * MIB,
    )
    assert ours.gpus == {GPU0: ours.totals}
    assert {g.gpu_id: (g.totals.faults, g.vm_faults) for g in found.gpus} == {
        GPU0: (3, 0),
        GPU1: (1, 1),
    }


def test_a_full_table_keeps_the_stopped_and_the_gpus_totals():
    events = stall(0, None, pid=1) + [
        e for pid in range(2, 202) for e in fault(pid * MS, BASE, pid=pid)
    ]
    found = snapshot(events, piece=10, max_processes=16)
    assert len(found.processes) <= 16
    assert len(found.processes) + found.forgotten_processes == 201
    assert (found.processes[0].pid, found.gpus[0].totals.faults) == (1, 200)


def test_hosts_are_apart_and_bounded():
    live = Live(max_processes=3)
    for number in range(5):
        for batch in paired(fault(S, BASE), host=f"node{number}"):
            live.add(batch)
    assert [p.header.host for p in live.snapshot().processes] == ["node2", "node3", "node4"]


def test_what_runs_beside_a_recording_imports_no_numpy():
    code = (
        "import sys, tracer.cli.summary, tracer.analysis.report.figures; "
        "from tracer.analysis import Live; print('numpy' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
