"""A part of a recording gets the same answer as it has in the whole, in every view."""

import json

import pytest

import tracer
from support import cli
from support.recordings import GPU0, header, write_batches
from support.report import PID, S, ids, process, stall
from tracer import Batch, End
from tracer import records as r
from tracer.analysis import analyse, check


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def recorded(events, name="trace.msgpack", end=200 * S, **fields):
    """Write a frame for each event, as a live recording of rare events has."""
    origin = header(**{"start_ns": 0} | fields)
    batches = [Batch([each], header=origin) for each in sorted(events, key=lambda e: e.time_ns)]
    write_batches(name, [*batches, Batch(header=origin, end=End(time_ns=end))])
    return name


def test_a_window_inside_a_stall_that_ended_is_not_stuck():
    retries = [
        r.QueueRestore(time_ns=second * S + 1, pid=PID, gpu_id=GPU0, rescheduled=True)
        for second in range(11, 110)
    ]
    path = recorded(process() + stall(10 * S, 100 * S) + retries)
    report = analyse(tracer.read(path, since=50, until=52))
    (only,) = report.processes[0].longest_stalls
    assert (only.duration_ns, only.retries, only.outcome) == (2 * S, 2, "complete")
    assert "stuck-restore" not in ids(report)


@pytest.mark.parametrize("selection", [{"since": "2h"}, {"pids": [999]}])
def test_a_guard_does_not_pass_on_a_selection_of_nothing(selection):
    report = analyse(tracer.read(recorded(process() + stall(S, 5 * S)), **selection))
    assert [each.outcome for each in check(report, "stalled>100ms")] == ["unseen"]
    assert report.summary == "Nothing that was traced matches the selection."


def test_a_guard_does_not_pass_by_the_kernel_log_of_a_machine_with_no_gpu():
    settings = {"kfd": None, "context": {"kernel_log": True}}
    report = analyse(tracer.read(recorded([], gpus=(), settings=settings)))
    checks = check(report, "resets>0", "vm-faults>0", "hangs>0", "incidents>0")
    assert {(each.outcome, each.no_gpu) for each in checks} == {("unseen", True)}


def test_a_healthy_job_matches_and_has_no_part_in_another_s_fault():
    fault = [
        r.VmFault(time_ns=20 * S, gpu_id=GPU0, tid=6, name="other"),
        r.KernelLog(
            time_ns=20 * S,
            text="amdgpu 0000:0a:00.0: amdgpu: [gfxhub] page fault (src_id:0 ring:24 vmid:8 "
            "pasid:32769, for process other pid 6 thread other pid 6)",
        ),
    ]
    path = recorded(process(job="1") + process("other", pid=6, job="2") + fault)
    for command in (
        ["report", path],
        ["tail", "--from", path],
        ["export", path, "-o", "-", "--format", "jsonl"],
    ):
        healthy, faulty = (cli(*command, "--job", job) for job in "12")
        assert "matches" not in healthy.stderr
        assert "vm-fault" not in healthy.stdout
        assert "fault" in faulty.stdout


@pytest.mark.parametrize("flag", ["--pid", "--only-pid"])
def test_tail_takes_the_pid_inside_a_container(flag):
    path = recorded(process(namespace_pid=57) + stall(S, S) + stall(S, S, pid=6))
    lines = cli("tail", "--from", path, flag, "57", "--kind", "stall", "--json").stdout
    assert [json.loads(line)["pid"] for line in lines.splitlines()] == [PID, PID]


@pytest.mark.parametrize("label", ["job", "container"])
@pytest.mark.parametrize(("reset_s", "count"), [(19, 1), (21, 0)])
def test_a_job_has_the_same_resets_in_its_row_as_alone(label, reset_s, count):
    events = process(**{label: "1"}) + stall(S, S) + [r.ProcessExit(time_ns=20 * S, pid=PID)]
    path = recorded([*events, r.ResetStart(time_ns=reset_s * S, gpu_id=GPU0, sequence=1)])
    row = analyse(tracer.read(path), by="job").groups[0]
    assert (row.key, row.stalled_ns, row.resets) == ("1", S, count)
    assert analyse(tracer.read(path, jobs=["1"])).hosts[0].resets == count


def test_a_host_that_rebooted_is_one_host(tmp_path):
    (tmp_path / "node").mkdir()
    for boot in 1, 2:
        fields = {"boot_id": str(boot), "trace_id": str(boot), "start_unix_ns": boot * 10**18}
        recorded(process() + stall(S, S), f"node/{boot}.msgpack", end=20 * S, **fields)
    assert "Traced 40 s on node1" in cli("report", "node").stdout
    assert ", 2 x " in cli("report", "node").stdout
    assert "node1  2 processes  2 GPUs  over all 40 s" in cli("top", "--from", "node").stdout


def test_diff_names_the_side_in_which_nothing_matches():
    before, after = recorded(stall(S, S), "before.msgpack"), recorded([], "after.msgpack")
    result = cli("diff", before, after, "--around", "stall", status=1)
    assert "in after.msgpack, the inputs hold no stall" in result.stderr


def test_top_shows_every_stall_that_was_open_at_the_end():
    events = [each for pid in range(1, 5) for each in stall(50 * S, None, pid=pid, retries=1)]
    frame = cli("top", "--from", recorded(events, end=100 * S)).stdout
    assert frame.count("ended in 50") >= 4


def test_a_kernel_log_among_recordings_is_not_passed_over_in_silence(tmp_path):
    recorded([])
    (tmp_path / "dmesg.txt").write_text("[ 1.000000] amdgpu: GPU reset begin!\n")
    assert "dmesg.txt was not read" in cli("report", ".").stderr
    assert "was not read" not in cli("report", ".", "./dmesg.txt").stderr
