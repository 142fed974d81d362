"""In the VM rig: real kprobes, and stalls that a real kernel's memory management causes.

This is a sample of the scenarios. test_sweep has them all, and the remedies.
"""

import json
import os
from collections import Counter

import pytest

import tracer
from support import cli, scenarios
from support.scenarios import part
from tracer import records

SAMPLE = ["madvise-beside-migration", "free", "python-fork", "compact", "vram", "close"]
OLD_SAMPLE = ["madvise", "khugepaged", "vram"]
# The guest reads unwind tables through an emulated file system, which on a busy host takes longer
# than these jobs live. Two jobs go first and are not judged, so that the tables are cached.
WARM_UP = "mprotect"
PYTHON_WARM_UP = "python-preexec"
PROBED = ["kfd_smi_event_queue_eviction", "kgd2kfd_schedule_evict_and_restore_process"]


@pytest.fixture(scope="module")
def guest(tmp_path_factory):
    return scenarios.run_guest(
        tmp_path_factory.mktemp("causes"),
        part("scenarios", [WARM_UP, PYTHON_WARM_UP, *SAMPLE, "idle+abrupt"]),
        "loss",
        part("many_cpus", ["madvise"]),
        part("invalidations", [WARM_UP, "punch-hole"]),
        "attached",
        "refusals",
        part("lockdown", ["madvise", "close"]),
    )


@pytest.fixture(scope="module")
def old_guest(tmp_path_factory):
    folder = tmp_path_factory.mktemp("causes")
    service = part("service", [WARM_UP, *OLD_SAMPLE])
    return scenarios.run_guest(folder, service, "attached", kernel="6.1")


@pytest.mark.parametrize("scenario", SAMPLE)
def test_a_stall_gets_its_true_cause_and_without_probes_no_wrong_one(guest, scenario):
    scenarios.check_proven(guest, "proven", scenario)
    scenarios.check_no_wrong_guess(guest, scenario)


def test_an_exit_is_no_stall(guest):
    scenarios.check_idle(guest, "idle+abrupt")


def test_each_stall_has_one_record_with_both_stacks(guest):
    pid = guest.pid("proven", "madvise-beside-migration")
    found = list(tracer.read(guest.path("proven"), pids=[pid]))
    causes = [each for each in found if isinstance(each, records.StallCause)]
    stalls = Counter(each.gpu_id for each in found if isinstance(each, records.Stall))
    assert len(causes) == max(stalls.values())
    cause = max(causes, key=lambda each: len(each.user_stack))
    assert (cause.trigger, cause.culprit_tid, cause.culprit_cgroup) == ("userptr", pid, "/command")
    assert cause.kernel_stack[0] == "kfd_smi_event_queue_eviction"
    assert "amdgpu_hmm_invalidate_hsa" in cause.kernel_stack
    assert [os.path.basename(path) for path in cause.user_files[:2]] == ["libc.so.6", "workload"]
    assert max(cause.user_stack) < 1 << 47


@pytest.mark.parametrize("scenario", OLD_SAMPLE)
def test_the_flight_recorder_proves_causes_with_the_units_capabilities(old_guest, scenario):
    assert old_guest.seen("service")["status"] == 0
    scenarios.check_proven(old_guest, "flight", scenario)


def test_what_the_driver_dropped_is_counted_exactly(guest):
    path = guest.path("loss")
    assert (guest.seen("loss")["status"], path.stat().st_uid) == (0, 65534)
    found = list(tracer.read(path))
    events = Counter(record.kind for record in found)
    lost = Counter()
    for record in found:
        if isinstance(record, records.Lost):
            lost[record.kinds[-1]] += record.count
    assert lost["fault_end"] > 0
    assert events["fault_start"] + lost["fault_end"] == 5000
    assert events["unmap"] + lost["unmap"] == 300
    assert events["queue_restore"] + lost["queue_restore"] == 400
    assert (events["throttle"], lost["reset_end"]) == (3, 0)
    assert f"{lost.total():,}" in cli("report", "--full", path).stdout


def test_many_cpus_share_their_probes_and_leave_none_behind(guest):
    seen = guest.seen("many_cpus")
    assert "kfd_smi_event_queue_eviction" in seen["during"]
    assert (seen["status"], seen["after"]) == (0, "")
    scenarios.check_proven(guest, "many_cpus", "madvise")
    with tracer.read(guest.path("many_cpus")) as recording:
        faults = sum(1 for _ in recording.records(records.FaultStart))
        assert faults + sum(lost.count for lost in recording.records(records.Lost)) == 5000


def test_invalidations_name_the_mapping_and_an_unknown_stack_is_shown(guest):
    report = scenarios.check_proven(guest, "invalidations", "punch-hole")
    evidence = report["findings"][0]["evidence"]
    assert "What was hit: /memfd:weights" in evidence
    assert "shmem_fallocate" in evidence
    pid = guest.pid("invalidations", "punch-hole")
    found = tracer.read(guest.path("invalidations"), pids=[pid])
    assert {each.size_bytes for each in found if isinstance(each, records.StallCause)} == {4096}


def test_only_our_definitions_are_removed_at_exit_or_by_the_next_run(guest):
    seen = guest.seen("invalidations")
    assert "p:kfd_tracer_" in seen["after_kill"]
    assert seen["after_exit"] == "p:other/theirs do_madvise\n"
    assert seen["kprobes"] == ""


@pytest.mark.parametrize(
    ("which", "notifier"),
    [("guest", "amdgpu_hmm_invalidate_hsa"), ("old_guest", "amdgpu_mn_invalidate_hsa")],
)
def test_the_probes_attach_to_the_real_driver(request, which, notifier):
    seen = request.getfixturevalue(which).seen("attached")
    armed = [line for line in seen["kprobes"].splitlines() if " amdgpu" in line.partition("+")[2]]
    for function in *PROBED, "amdgpu_bo_move", notifier:
        assert f"amdgpu:{function}" in seen["probes"]
        assert any(f" {function}+0x" in line and "DISABLED" not in line for line in armed)
    assert any("kfd_smi_event_page_fault_start" in line for line in armed)


@pytest.mark.parametrize(
    ("condition", "cause", "remedy"),
    [
        ("paranoid 3", "need CAP_SYS_ADMIN", "sudo"),
        ("paranoid 2", "need CAP_PERFMON", "sudo"),
        ("paranoid -1", "need CAP_PERFMON", "sudo"),
        ("no syslog", "names in kernel stacks are hidden", "CAP_SYSLOG"),
        ("kptr_restrict", "kptr_restrict is 2", "kptr_restrict=1"),
        ("user namespace", "user namespace", "root on the host"),
        ("pid namespace", "pids of its own", "--pid=host"),
    ],
)
def test_each_refusal_is_one_line_with_its_remedy(guest, condition, cause, remedy):
    check = guest.seen("refusals")[condition]
    assert check["status"] == "gap"
    assert cause in check["detail"]
    assert remedy in check["remedy"]


def test_invalidations_that_cannot_be_had_stop_the_command_from_starting(guest):
    status, stdout, stderr = guest.seen("refusals")["invalidations"]
    assert (status != 0, stdout) == (True, "")
    assert "cannot probe invalidations: kernel probes need CAP_SYS_ADMIN" in stderr.splitlines()[-1]


def test_under_lockdown_tracepoints_stand_in(guest):
    seen = guest.seen("lockdown")
    assert guest.seen("refusals")["root"]["status"] == seen["integrity"]["status"] == "ok"
    (line,) = (line for line in seen["stderr"].splitlines() if "lockdown" in line and "=" in line)
    assert "tracepoints stand in" in line
    for scenario in "madvise", "close":
        scenarios.check_proven(guest, "lockdown", scenario)


def test_every_view_carries_the_cause(guest, tmp_path):
    path, pid = guest.path("proven"), guest.pid("proven", "free")
    assert "free (brk) by the process itself" in cli("tail", "--from", path).stdout
    cli("report", "--html", tmp_path / "page.html", path)
    assert "by freeing memory (brk) at workload.c" in (tmp_path / "page.html").read_text()
    groups = json.loads(cli("report", "--json", "--by", "cause", path).stdout)["groups"]
    assert {"brk", "vram", "fork"} <= {group["key"] for group in groups}
    lines = cli("export", "--format", "jsonl", "--kind", "stall_cause", "--pid", pid, path).stdout
    assert {json.loads(line).get("cause") for line in lines.splitlines()} - {None} == {"brk"}
