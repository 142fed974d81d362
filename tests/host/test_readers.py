"""The readers of /proc, sysfs and the kernel log, on constructed files."""

import shutil

import pytest

from support.host import write_counters
from tracer.host import chips, processes, procfs
from tracer.host.counters import PROBES, DriverCounters
from tracer.host.kernel_log import LogDecoder
from tracer.host.memory import Memory
from tracer.host.pace import Budget
from tracer.host.settings import read_settings
from tracer.records.header import Gpu

ID = "0123456789ab" + "c" * 52
S = 10**9


@pytest.mark.parametrize(
    ("path", "container", "job"),
    [
        ("/user.slice/user-1000.slice/session-3.scope", None, None),
        (f"/system.slice/docker-{ID}.scope", ID[:12], None),
        (f"/kubepods.slice/kubepods-pod1f_2e.slice/cri-containerd-{ID}.scope", ID[:12], None),
        (f"/machine.slice/libpod-{ID}.scope/container", ID[:12], None),
        ("/lxc.payload.web/init.scope", "web", None),
        ("/system.slice/slurmstepd.scope/job_812/step_0/user/task_3", None, "812"),
        ("/home/job_812", None, None),
    ],
)
def test_cgroups(path, container, job):
    assert processes.parse_cgroup(f"0::{path}\n") == (path, container, job)


def test_the_old_hierarchy_is_used_where_the_new_one_says_nothing():
    text = "5:cpu:/\n4:memory:/slurm/uid_7/job_9/step_0\n0::/\n"
    assert processes.parse_cgroup(text) == ("/slurm/uid_7/job_9/step_0", None, "9")
    assert processes.parse_cgroup("") == (None, None, None)


@pytest.mark.parametrize(
    ("variables", "rank"),
    [
        ({"SLURM_PROCID": "0", "RANK": "5"}, 5),
        ({"OMPI_COMM_WORLD_RANK": "0"}, 0),
        ({"RANK": "first", "PMI_RANK": "2"}, 2),
        ({"RANK": "9" * 12}, None),
    ],
)
def test_ranks(variables, rank):
    assert processes.rank_in(variables) == rank


def test_activity_holds_only_what_rose_and_only_when_it_did(tmp_path):
    def write(stalls, waited_us):
        vmstat = f"nr_free_pages {stalls}\npgfault {stalls}\ncompact_stall {stalls}\npswpin 4\n"
        (tmp_path / "vmstat").write_text(vmstat)
        lines = f"some avg10=0.00 total={waited_us}\nfull avg10=0.00 total=1\n"
        (tmp_path / "pressure/memory").write_text(lines)

    (tmp_path / "pressure").mkdir()
    write(10, 100)
    memory = Memory(str(tmp_path))
    assert memory.sample() == []
    write(13, 350)
    quiet, busy = memory.sample()
    assert (quiet.vmstat, quiet.pressure_some_ns) == ({}, 0)
    assert busy.vmstat == {"compact_stall": 3}
    assert (busy.pressure_some_ns, busy.pressure_full_ns) == (250_000, 0)
    assert busy.time_ns - busy.interval_ns == quiet.time_ns


def test_pressure_that_is_not_measured_is_none(tmp_path):
    (tmp_path / "vmstat").write_text("pswpout 1\n")
    (activity,) = Memory(str(tmp_path)).sample(last=True)
    assert activity.pressure_some_ns is activity.pressure_full_ns is None


def test_settings(tmp_path):
    for path, text in {
        "proc/sys/kernel/numa_balancing": "1\n",
        "sys/kernel/mm/transparent_hugepage/enabled": "always [madvise] never\n",
        "sys/module/amdgpu/parameters/noretry": "-1\n",
    }.items():
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(text)
    assert read_settings(str(tmp_path)) == {
        "kernel.numa_balancing": "1",
        "transparent_hugepage.enabled": "madvise",
        "amdgpu.noretry": "-1",
    }


def test_only_amdgpus_lines_are_kept_from_the_log():
    lines = [
        b"3,7,5000000,-;amdgpu 0000:03:00.0: amdgpu: task caf\\xc3\\xa9\\x1b\\xff\n DEVICE=pci\n",
        b"6,8,5000001,-;usb 1-1: new device\n DRIVER=amdgpu\n",
        b"12,9,5500000,c;kfd kfd: added device\n",
        b"no line at all",
    ]
    found = LogDecoder(104 * S, 100 * S).decode(lines, 106 * S)
    assert [(line.time_ns, line.level, line.text) for line in found] == [
        (105 * S, 3, "amdgpu 0000:03:00.0: amdgpu: task café\x1b\\xff"),
        (105.5 * S, 4, "kfd kfd: added device"),
    ]


@pytest.mark.parametrize(("offset_ns", "time_ns"), [(0, 104 * S), (500 * S, 106 * S)])
def test_a_drifted_log_clock_is_brought_between_two_readings(offset_ns, time_ns):
    (line,) = LogDecoder(104 * S, offset_ns).decode([b"3,1,5000000,-;amdgpu: x\n"], 106 * S)
    assert line.time_ns == time_ns


def test_of_64_gpus_few_are_read_but_one_that_comes_into_use_is_found(tmp_path, monkeypatch):
    for gpu_id in range(1, 65):
        write_counters(tmp_path, 5, gpu_id, vram=4096 * (gpu_id == 1))
    counters = DriverCounters(str(tmp_path / "5"))
    assert len(counters.read(5)) == 64
    reads, read_value = [], procfs.read_value
    monkeypatch.setattr(procfs, "read_value", lambda path: reads.append(path) or read_value(path))
    assert counters.read(5) == [] and len(reads) <= 10 + PROBES
    write_counters(tmp_path, 5, 40, vram=1)
    write_counters(tmp_path, 5, 50, faults=1)
    assert 40 in [reading.gpu_id for _ in range(64 // PROBES) for reading in counters.read(5)]
    assert [reading.gpu_id for _ in range(64) for reading in counters.read(5)] == [50]


def test_a_folder_half_removed_gives_no_reading_and_a_missing_counter_is_none(tmp_path):
    for gpu_id in 1, 2:
        write_counters(tmp_path, 5, gpu_id, faults=3)
    shutil.rmtree(tmp_path / "5/counters_2")  # a GPU without SVM
    counters = DriverCounters(str(tmp_path / "5"))
    assert [(r.faults, r.evicted_ms) for r in counters.read(5)] == [(3, 0), (None, 0)]
    shutil.rmtree(tmp_path / "5/counters_1")
    assert counters.read(5) == []


def test_a_budget_allows_a_burst_and_then_only_its_share():
    budget = Budget(0.01, 0.5)
    budget.spend(1000, 0.4)
    assert budget.due < 1000
    budget.spend(1000, 0.2)
    assert budget.due == pytest.approx(1010)


@pytest.mark.parametrize(
    ("architecture", "device_id", "xnack", "apu"),
    [
        ("gfx90a", 0x740F, True, False),
        ("gfx942", 0x74A1, True, False),
        ("gfx942", 0x74A0, True, True),
        ("gfx1030", None, False, False),
        ("gfx1151", None, False, True),
        ("gfx1201", None, False, False),
        ("gfx1250", None, None, False),
        (None, None, None, False),
    ],
)
def test_chips(architecture, device_id, xnack, apu):
    gpu = Gpu(gpu_id=1, architecture=architecture, device_id=device_id)
    assert (chips.has_xnack(gpu), chips.is_apu(gpu)) == (xnack, apu)
