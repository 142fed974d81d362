"""The context, `top` and `doctor` on a kernel with the driver's events and counters."""

import json
import re
import shutil
import tempfile
from pathlib import Path

import pytest

import tracer
from support import cli, in_vm, need_rig
from support.host import Seen, compiled
from support.runtime import need_shim
from tracer import records


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    share = Path(tempfile.mkdtemp(prefix="kfd-tracer-test-"))
    guest = Path(__file__).with_name("guest.py")
    try:
        need_rig("kfd-vm")
        need_shim()
        in_vm(
            *compiled(guest, tmp_path_factory.mktemp("bytecode")), guest, share=share, timeout=560
        )
        yield share
    finally:
        shutil.rmtree(share)


def load(folder, name):
    seen = Seen()
    with tracer.read(folder / f"{name}.msgpack") as recording:
        seen.records, seen.header = list(recording.records()), recording.header
    return seen


def check_work(seen):
    """The job's one stall, three faults and eight pages are in the driver's counters too."""
    (stall,) = seen.of(records.Stall)
    last = seen.of(records.ProcessCounters, pid=stall.pid, gpu_id=stall.gpu_id)[-1]
    assert (last.faults, last.pages_in, last.pages_out, last.vram_bytes) == (3, 8, 0, 8192)
    assert last.evicted_ms == pytest.approx(stall.duration_ns / 1e6, abs=100)
    assert seen.of(records.Mapping, pid=stall.pid, path="[stack]")
    return seen.of(records.Process, pid=stall.pid)[-1]


def as_root_everything_is_recorded(folder):
    seen = load(folder, "everything")
    process = check_work(seen)
    assert (process.name, process.namespace_pid, process.job, process.rank) == ("sh", 1, "812", 3)
    assert (process.container, process.environment) == ("0123456789ab", {"HSA_XNACK": "1"})
    assert b"s3cret" not in (folder / "everything.msgpack").read_bytes()
    assert [r.settings["vm.swappiness"] for r in seen.of(records.HostSettings)] == ["33", "44"]
    activity = seen.of(records.HostActivity)
    assert sum(r.vmstat.get("compact_migrate_scanned", 0) for r in activity) > 0
    assert all(r.pressure_some_ns is not None for r in activity)
    (line,) = seen.of(records.KernelLog)
    assert (line.level, line.text) == (3, "amdgpu: ring timeout \x1b[2J")
    assert seen.of(records.Stall)[0].time_ns < line.time_ns < activity[-1].time_ns


def a_clock_that_jumps_is_mentioned_and_changes_no_duration(folder):
    seen = load(folder, "clock")
    forwards, back = (notice.text for notice in seen.of(records.Notice, topic="clock"))
    assert re.search(r"forwards by 2 h", forwards) and re.search(r"back by 1 h", back)
    assert 0 < seen.of(records.Stall)[0].duration_ns < 200e9


def a_reused_pid_is_two_processes(folder):
    seen = load(folder, "reuse")
    first, second = (
        seen.of(records.Process, environment={"HSA_HOLDER": name})[0]
        for name in ("first", "second")
    )
    assert first.pid == second.pid == 20000 and first.start_ns < second.start_ns
    (exit_,) = seen.of(records.ProcessExit, pid=20000)
    assert seen.records.index(first) < seen.records.index(exit_) < seen.records.index(second)
    report = json.loads(cli("report", "--json", folder / "reuse.msgpack").stdout)
    found = [
        (p["exited"], p["stalls"], p["faults"]) for p in report["processes"] if p["pid"] == 20000
    ]
    # The first holder's eviction ended in its exit, and so is no stall.
    assert sorted(found) == [(False, 1, 3), (True, 0, 0)]


def no_child_of_a_job_that_forks_heavily_is_left_stuck(folder):
    seen = load(folder, "forks")
    assert len(seen.of(records.Stall, outcome="exited")) == 60
    stalled = {stall.pid for stall in seen.of(records.Stall)}
    assert {process.pid for process in seen.of(records.Process)} <= stalled
    assert len(seen.of(records.ProcessExit)) == 60


def without_root_a_launched_command_has_all_but_the_log(folder):
    seen = load(folder, "launched")
    assert check_work(seen).name == "sh"
    assert [name for name, on in seen.header.settings["context"].items() if not on] == [
        "kernel_log"
    ]


def in_a_container_the_command_is_known_by_the_hosts_pid(folder):
    seen = load(folder, "container")
    process = check_work(seen)
    assert process.name == "sh" and process.namespace_pid == seen.header.pid != process.pid
    assert seen.of(records.ProcessExit, pid=process.pid)


def without_root_anothers_process_shows_its_name_and_counters(folder):
    seen = load(folder, "attached")
    (process,) = seen.of(records.Process)
    assert (process.name, process.environment) == ("sh", None)
    assert not seen.of(records.QueueEvict) and not seen.of(records.Mapping)
    frames = (folder / "top.txt").read_text()
    rows = re.findall(rf"^ *{process.pid} sh .*", frames, re.MULTILINE)
    assert re.search(r" 0% .* 0 B .* from counters$", next(r for r in rows if "8 KiB" in r))
    assert re.search(r" [1-9]\d*% .* [\d.]+ m?s .* exited$", rows[-1])


def doctor_tells_each_user_what_is_missing(folder):
    def gaps(name):
        found = json.loads((folder / f"{name}.json").read_text())
        remedies = {c["id"]: c["remedy"] for c in found["checks"] if c["status"] == "gap"}
        assert all(remedies.values())
        return found["can_see"], {k: v for k, v in remedies.items() if k not in ("native", "shim")}

    can_see, found = gaps("root")
    assert can_see["all_events"] and list(found) == ["xnack"]
    can_see, found = gaps("nobody")
    assert can_see["launched_events"] and can_see["process_counters"] and not can_see["all_events"]
    assert list(found) == ["capability", "xnack", "kernel_log", "perf", "causes"]
    can_see, found = gaps("refused")
    assert not can_see["launched_events"] and "usermod -aG root" in found["device"]
    assert "--pid=host" in gaps("container")[1]["container"]


def check_workers(seen):
    """Return the last descriptions of the worker that loaded the shim, and of the other."""
    (stall,) = seen.of(records.Stall)
    covered = seen.of(records.Process, pid=stall.pid)[-1]
    assert (covered.name, covered.rank, covered.covered) == ("covered", 5, True)
    missed = seen.of(records.Process, name="uncovered")[-1]
    assert missed.covered is False
    (notice,) = seen.of(records.Notice, topic="uncovered")
    assert f"process {missed.pid} of the job" in notice.text
    assert seen.header.settings["kfd"]["finds_workers"]
    return covered, missed


def a_worker_that_hands_over_nothing_is_found_and_fails_a_guard(folder):
    seen = load(folder, "workers")
    _, missed = check_workers(seen)
    assert seen.of(records.ProcessCounters, pid=missed.pid)[-1].evicted_ms >= 250
    done = cli("report", "--fail-if", "stalled>1h", folder / "workers.msgpack", status=4)
    assert "not traced" in " ".join(done.stdout.split())


def in_a_container_workers_have_their_names_and_the_hosts_pids(folder):
    seen = load(folder, "container-workers")
    covered, _ = check_workers(seen)
    assert covered.namespace_pid != covered.pid
    assert seen.of(records.ProcessCounters, pid=covered.pid)[-1].evicted_ms >= 250


def test_one_boot(folder, subtests):
    """One test, so that parallel workers do not each boot a guest."""
    for check in (
        as_root_everything_is_recorded,
        a_clock_that_jumps_is_mentioned_and_changes_no_duration,
        a_reused_pid_is_two_processes,
        no_child_of_a_job_that_forks_heavily_is_left_stuck,
        without_root_a_launched_command_has_all_but_the_log,
        in_a_container_the_command_is_known_by_the_hosts_pid,
        without_root_anothers_process_shows_its_name_and_counters,
        doctor_tells_each_user_what_is_missing,
        a_worker_that_hands_over_nothing_is_found_and_fails_a_guard,
        in_a_container_workers_have_their_names_and_the_hosts_pids,
    ):
        with subtests.test(check.__name__):
            check(folder)
