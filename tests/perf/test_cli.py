"""-e, --sample and `list` in the installed command, and the refusals that need no other kernel."""

import ctypes
import errno
import json
import os
import re
import resource
import struct
import subprocess
import sys

import pytest

import tracer
from support import KFD_TRACER, cli, json_lines, need_root, perf
from tracer.doctor.inventory.perf import event_lines, find_events
from tracer.perf import events, refusals, syscall
from tracer.records import Counter, Notice, Sample

DEFAULTS = {"task-clock", "page-faults", "context-switches"}
ABOUT_THE_DRIVER = re.compile("AMD GPU|/dev/kfd|driver events|children")


def read(path, kind):
    with tracer.read(path) as recording:
        return list(recording.records(kind))


@pytest.fixture
def record(tmp_path):
    """Runs `record`, and returns its lines that are not about the missing GPU or driver."""

    def run(*arguments, before=(), status=0, **options):
        command = [*before, KFD_TRACER, "record", "--quiet", "--force", *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, **options)
        assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stderr
        run.stdout = done.stdout
        return [line for line in done.stderr.splitlines() if not ABOUT_THE_DRIVER.search(line)]

    run.path = tmp_path / "trace.msgpack"
    run.counted = lambda: {reading.name: reading.value for reading in read(run.path, Counter)}
    return run


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        ([], DEFAULTS),
        (["--no-counters"], set()),
        (["-e", "faults:u,cs", "-e", "{cpu-clock}"], {"faults:u", "cs", "cpu-clock"}),
    ],
)
def test_what_record_counts(record, workload, arguments, names):
    perf.need_privilege()
    assert record(*arguments, "--", workload, 10) == []
    assert record.counted().keys() == names


def test_tail_counts_only_when_asked(workload):
    def counted(*arguments):
        said = cli("tail", "--json", *arguments, "--", workload, 1000).stderr.splitlines()
        lines = json_lines("\n".join(line for line in said if line.startswith("{")))
        return [line for line in lines if line["kind"] == "counter"]

    assert counted() == []
    last = counted("-e", "page-faults", "--counter-interval", "10ms")[-1]
    assert (last["name"], last["running_ns"]) == ("page-faults", last["enabled_ns"])
    assert 1000 <= last["value"] < 1200


def test_a_compressed_recording_has_every_page(record, workload, tmp_path):
    record("--sample", "page-faults/1", "--callchain", "-o", "t.msgpack.zst", "--", workload, 2000)
    ((_, _, address),) = perf.regions(record.stdout)
    found = read(tmp_path / "t.msgpack.zst", Sample)
    assert set(perf.pages_of(address, 2000)) <= {sample.address for sample in found}
    assert all(sample.callchain[0] == sample.ip for sample in found)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["-e", "page-fault"], 1, "did you mean page-faults"),
        (["-e", "amdgpu_99/event=7/"], 1, "there is no PMU 'amdgpu_99'"),
        (["-e", "software/config=99/"], 1, "cannot count software/config=99/"),
        (["-e", "{cs"], 2, "cannot read the event name"),
        (["-e", "cs", "--counter-interval", "0"], 2, "at least 0.001 s"),
        (["-e", "cs", "--no-counters"], 2, "only one of"),
        (["--sample", "cs/0"], 2, "period or frequency"),
        (["--sample", "cpu-clock/99999999Hz"], 1, "perf_event_max_sample_rate"),
        (["--callchain"], 2, "needs --sample"),
    ],
)
def test_a_refusal_is_one_line_and_nothing_runs(record, tmp_path, arguments, status, message):
    perf.need_perf_events()
    lines = record(*arguments, "--", "touch", "ran", status=status)
    (line,) = [line for line in lines if "not counting" not in line]
    assert message in line
    assert os.listdir(tmp_path) == []


def test_a_recording_cannot_be_sampled(record):
    (line,) = record("--from", os.devnull, "-e", "cs", status=2)
    assert "--from cannot" in line


def test_without_privilege_the_defaults_shrink_in_one_notice(record, workload):
    (line,) = record("--", workload, 1000, before=perf.unprivileged())
    assert "not counting context-switches, and counting page-faults in user mode only" in line
    assert "perf_event_paranoid=1" in line and "CAP_PERFMON" in line
    assert record.counted().keys() == {"task-clock", "page-faults"}
    assert record.counted()["page-faults"] >= 1000
    assert any(notice.text in line for notice in read(record.path, Notice))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ["-e", "context-switches", "--", "true"],
            "kernel mode, and kernel.perf_event_paranoid is 2",
        ),
        (["-e", "page-faults:k", "--", "true"], "perf_event_paranoid=1"),
        (
            ["--sample", "page-faults", "--all"],
            "whole machine, and kernel.perf_event_paranoid is 2",
        ),
        (["-e", "page-faults", "--pid", "1"], "process 1 is another user's"),
        (["--sample", "cpu-clock/99999999Hz", "--", "true"], "perf_event_max_sample_rate"),
    ],
)
def test_without_privilege_what_was_asked_for_is_an_error(record, arguments, message):
    lines = record("--duration", "1ms", *arguments, before=perf.unprivileged(), status=1)
    assert message in lines[-1]


@pytest.mark.parametrize("event", ["page-faults", "page-faults:u"])
def test_without_privilege_samples_have_their_call_chains(record, workload, event):
    record("--sample", event, "--callchain", "--", workload, 1, before=perf.unprivileged())
    ((_, _, address),) = perf.regions(record.stdout)
    (sample,) = (each for each in read(record.path, Sample) if each.address == address)
    assert sample.callchain[0] == sample.ip and len(sample.callchain) > 1


def test_without_privilege_sampling_a_tracepoint_names_the_level_that_allows_it(record):
    perf.need_tracefs()
    arguments = ["--no-counters", "--sample", "sched:sched_switch", "--", "true"]
    (line,) = record(*arguments, before=perf.unprivileged(), status=1)
    assert "perf_event_paranoid=-1" in line


def test_with_cap_perfmon_alone_nothing_is_refused(record):
    need_root()
    before = [word.replace("set=-all", "set=-all,+perfmon") for word in perf.unprivileged()]
    record("-e", "context-switches", "--all", "--duration", "10ms", before=before)
    assert record.counted()["context-switches"] > 0


def test_rings_shrink_to_the_memory_that_may_be_locked(record, workload):
    def no_locked_memory():
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, 0))

    arguments = ["--no-counters", "--sample", "faults:u,minor-faults:u,major-faults:u"]
    options = {"before": perf.unprivileged(), "preexec_fn": no_locked_memory}
    (line,) = record(*arguments, "--", workload, 1, **options)
    assert "rings have only" in line and "ulimit -l" in line
    ((_, _, address),) = perf.regions(record.stdout)
    assert address in {sample.address for sample in read(record.path, Sample)}
    many = ",".join(f"faults/name=n{n}/u" for n in range(200))
    (line,) = record("--no-counters", "--sample", many, "--", "true", status=1, **options)
    assert "too little memory may be locked" in line


def as_docker_does(number):
    """Have seccomp answer perf_event_open with this errno."""
    steps = [(0x20, 0, 0, 0), (0x15, 0, 1, syscall._NUMBERS[syscall.MACHINE])]
    steps += [(0x06, 0, 0, 0x50000 | number), (0x06, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl, no_new_privileges, set_seccomp = ctypes.CDLL(None).prctl, 38, 22
    assert prctl(no_new_privileges, *map(ctypes.c_long, (1, 0, 0, 0))) == 0
    assert prctl(set_seccomp, ctypes.c_long(2), program) == 0


@pytest.mark.parametrize("number", [errno.EPERM, errno.ENOSYS])
def test_seccomp_is_a_notice_for_the_defaults_and_else_an_error(record, number):
    perf.need_perf_events()
    options = {"preexec_fn": lambda: as_docker_does(number)}
    (line,) = record("--", "sh", "-c", "exit 7", status=7, **options)
    assert "not counting task-clock, page-faults, context-switches: a seccomp filter" in line
    (line,) = record("--no-counters", "--sample", "page-faults", "--", "true", status=1, **options)
    assert "cannot sample page-faults: a seccomp filter" in line


@pytest.mark.parametrize("option", ["-e", "--sample"])
def test_too_few_descriptors_is_one_line(record, workload, option):
    def few():
        resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))

    with perf.waiting(workload, 1, "threads=60") as job:
        arguments = ["--pid", job.pid, "--no-counters"][: 2 if option == "-e" else 3]
        (line,) = record(*arguments, option, "faults:u", status=1, preexec_fn=few)
    assert "too many open files" in line and "the limit is 40; raise it (ulimit -n)" in line


def test_running_out_of_descriptors_at_any_point_leaks_none():
    perf.need_perf_events()
    script = """
import os, resource, tracer
from tracer.perf import descriptors, sampling
groups, scope = tracer.sources.Samples("{faults,cpu-clock}")._groups, descriptors.Scope(os.getpid())
before, (soft, hard) = os.listdir("/proc/self/fd"), resource.getrlimit(resource.RLIMIT_NOFILE)
for limit in range(3, soft):
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    try:
        sampling.Sampling(groups, scope, callchain=False, ring_bytes=65536).close()
        break
    except tracer.UnavailableError as error:
        print(error)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        assert os.listdir("/proc/self/fd") == before
        assert "perf_event" not in open("/proc/self/maps").read()
"""
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert len(lines) > 6
    assert all("ulimit -n" in line for line in lines)


def test_a_missing_hardware_pmu_is_named():
    error = OSError(errno.ENOENT, "No such file or directory")
    assert "no PMU that offers it" in refusals.cause(error, events.built_in("cycles"), 1).cause


def test_list_shows_what_this_machine_has():
    perf.need_tracefs()
    described = json.loads(cli("list", "--json").stdout)["perf"]
    assert "page-faults" in described["blocks"][0]["counters"]
    assert "sched:sched_switch" in described["tracepoints"]
    assert described["access"] == {"user": None, "kernel": None, "machine": None}
    assert "sched:sched_switch" in cli("list", "--all").stdout


def test_list_says_what_is_not_allowed():
    said = subprocess.check_output([*perf.unprivileged(), KFD_TRACER, "list"], text=True)
    assert "cannot count kernel mode" in said and "cannot count anything" not in said


def test_list_on_an_amd_machine(monkeypatch, tmp_path):
    perf.use_sysfs(monkeypatch, tmp_path, perf.PMUS | {"odd\x1b": {"events/a\nb": "config=1"}})
    lines = list(event_lines(find_events(), everything=False))
    assert "  amdgpu_1: 6 events, 4 at once, machine-wide" in lines
    assert "amd_iommu_1/mem_trans_total/" in " ".join(lines)
    assert "tracefs is not mounted" in " ".join(lines)
    assert all(line.isprintable() for line in lines)
