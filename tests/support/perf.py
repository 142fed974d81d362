"""For the perf tests: a workload, constructed sysfs trees and rings, and a model of a PMU."""

import contextlib
import errno
import mmap
import os
import shutil
import struct
import subprocess
from pathlib import Path

import tracer
from support import TESTS, need, need_program
from tracer.perf import events, pmus, refusals, syscall

WORKLOAD_SOURCE = TESTS / "perf" / "workload.c"
PAGE = mmap.PAGESIZE


def build_workload(path, *flags, compiler="gcc"):
    strict = ["-O1", "-fno-omit-frame-pointer", "-Wall", "-Wextra", "-Werror", "-D_GNU_SOURCE"]
    command = [need_program(compiler), *strict, "-pthread", *flags, "-o", path, WORKLOAD_SOURCE]
    subprocess.run(command, check=True)
    return str(path)


def regions(output):
    """The workload's (pid, tid, address) for each region that it touched."""
    lines = (line.split() for line in output.splitlines())
    return [tuple(map(int, words[1:])) for words in lines if words[:1] == ["region"]]


def pages_of(address, count):
    return range(address, address + count * PAGE, PAGE)


@contextlib.contextmanager
def waiting(workload, *arguments):
    """The workload, with its threads started, until `communicate()` lets it go."""
    command = [workload, *map(str, arguments), "wait"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout.readline() == "ready\n"
        yield job


def need_perf_events():
    allowed = syscall.can_open(events.built_in("cpu-clock"), syscall.Mode())
    need(allowed, "perf events are not allowed here")


def need_privilege():
    need_perf_events()
    need(refusals.is_privileged(), "needs CAP_PERFMON")


def need_tracefs():
    need_privilege()
    if shutil.which("perf"):  # which mounts it
        subprocess.run(["perf", "list", "sched:sched_switch"], capture_output=True)
    need(os.access("/sys/kernel/tracing/events/sched", os.R_OK), "tracefs is not readable")


def unprivileged():
    """The start of a command that runs with no capabilities, at perf_event_paranoid 2."""
    need(refusals.paranoid() == 2, "kernel.perf_event_paranoid is not 2")
    need_perf_events()
    if os.geteuid():
        return []
    return [need_program("setpriv"), "--bounding-set=-all", "--inh-caps=-all"]


def perf_holdings():
    """The descriptors and mappings of perf's, and the epoll descriptors, that this process has."""
    links = []
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            links.append(os.readlink(f"/proc/self/fd/{fd}"))
    mapped = Path("/proc/self/maps").read_text().count("[perf_event]")
    return links.count("anon_inode:[perf_event]"), links.count("anon_inode:[eventpoll]"), mapped


class Collector:
    """A sink that keeps everything."""

    def __init__(self):
        self.batches = []

    async def __call__(self, batches):
        async for batch in batches:
            self.batches.append(batch)

    def of(self, *kinds):
        return [record for batch in self.batches for record in batch.records(*kinds)]

    @property
    def header(self):
        return self.batches[0].header


async def traced(*sources, during=None, **target):
    """Trace until the target exits, or for as long as `during` takes. Returns a Collector."""
    sink = Collector()
    async with tracer.open_trace(sources=sources, sinks=[sink], **target) as trace:
        await (during or trace.wait)()
    return sink


# Constructed from the drivers' documented formats. None of it was captured from hardware.
_IOMMU = {
    "cpumask": "0",
    "format/csource": "config:0-7",
    "format/devid": "config:8-23",
    "format/domid": "config:24-39",
    "format/pasid": "config:40-59",
    "format/devid_mask": "config1:0-15",
    "format/domid_mask": "config1:16-31",
    "format/pasid_mask": "config1:32-51",
    "events/mem_pass_untrans": "csource=0x01",
    "events/mem_trans_total": "csource=0x05",
    "events/mem_iommu_tlb_pte_mis": "csource=0x07",
}
_FABRIC = {
    "format/event": "config:0-7",
    "format/instance": "config:8-15",
    "format/umask": "config:16-23",
}


def _xgmi(first, links):
    terms = "event=0x7,instance={:#x},umask=0x2,type=0x2"
    outbound = {f"events/xgmi_link{k}_data_outbound": terms.format(first + k) for k in range(links)}
    return _FABRIC | {"format/type": "config:56-63"} | outbound


PMUS = {
    "software": {"type": "1"},
    "amd_iommu_0": {"type": "20"} | _IOMMU,
    "amd_iommu_1": {"type": "21"} | _IOMMU,
    "amdgpu_0": {"type": "30"} | _xgmi(0x46, 2),
    "amdgpu_df_0": {"type": "31", "events/cake0_pcsout_txdata": "event=0x7,instance=0x46,umask=0x2"}
    | _FABRIC,
    "amdgpu_1": {"type": "32"} | _xgmi(0x4B, 6),
    "cpu": {
        "type": "4",
        "format/event": "config:0-7,32-35",
        "format/umask": "config:8-15",
        "format/edge": "config:18",
        "format/odd": "config1:1,6-10,44",
        "format/far": "config2:0-63",
        "events/retired": "event=0x1c0,edge",
        "events/choose": "event=0x2e,umask=?",
    },
    "power": {
        "type": "40",
        "cpumask": "0,1",
        "format/event": "config:0-7",
        "events/energy-pkg": "event=0x02",
        "events/energy-pkg.scale": "2.3283064365386962890625e-10",
        "events/energy-pkg.unit": "Joules",
    },
}
OLD_IOMMU = {"amd_iommu": {"type": "20"} | _IOMMU}
GPU_ID, GPU_ADDRESS = 53912, "0000:c3:00.0"


def write_sysfs(root, described=PMUS, iommu="ivhd1"):
    """A machine with these PMUs, and one GPU behind that IOMMU."""
    node = "class/kfd/kfd/topology/nodes/1"
    files = {
        "devices/system/cpu/online": "0-1",
        f"{node}/gpu_id": str(GPU_ID),
        f"{node}/name": "arcturus",
        f"{node}/properties": f"simd_count 480\nlocation_id {0xC300}\ndomain 0",
    }
    for pmu, own in described.items():
        files |= {f"bus/event_source/devices/{pmu}/{name}": text for name, text in own.items()}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    (device := root / "bus/pci/devices" / GPU_ADDRESS).mkdir(parents=True)
    (device / "iommu").symlink_to(f"../../0000:c0:00.2/iommu/{iommu}")
    return root


def use_sysfs(monkeypatch, root, *arguments, **options):
    monkeypatch.setattr(pmus, "SYSFS", write_sysfs(root, *arguments, **options))
    return root


class ModelEvent:
    def __init__(self, attr, pid, cpu):
        self.type, _, self.config, _, _, _, self.flags = struct.unpack_from("=IIQQQQQ", attr)
        self.pid, self.cpu = pid, cpu
        self.on = self.failed = False
        self.total = self.hardware = self.enabled_ns = self.running_ns = 0


class ModelKernel:
    """Stands in for the system calls, as a kernel with `slots` counters on each PMU would answer.

    Opens succeed however many there are. Pinned events get slots first, and one that gets none
    reads as nothing. The others share what is left. An IOMMU adds its whole hardware count at each
    read. `refuse` maps (call, config's low byte) to an errno.
    """

    def __init__(self, monkeypatch, slots=4):
        self.slots, self.refuse, self.events = slots, {}, {}
        for name in "open_event", "control", "read":
            monkeypatch.setattr(syscall, name, getattr(self, name))

    def _maybe_refuse(self, call, event):
        if number := self.refuse.get((call, event.config & 0xFF)):
            raise OSError(number, os.strerror(number))

    def open_event(self, attr, pid, cpu, leader=-1):
        event = ModelEvent(attr, pid, cpu)
        self._maybe_refuse("open", event)
        if event.type >= 20 and (pid != -1 or cpu == -1 or event.flags & 0xF0):
            raise OSError(errno.EINVAL, "Invalid argument")
        fd = os.memfd_create("model")
        self.events[fd] = event
        return fd

    def live(self):
        """The events whose descriptors are still open."""
        return [e for fd, e in self.events.items() if "model" in os.path.realpath(f"/dev/fd/{fd}")]

    def control(self, fd, request, argument=0):
        event = self.events[fd]
        self._maybe_refuse("enable" if request == syscall.ENABLE else "disable", event)
        event.total, event.hardware = event.total + event.hardware, 0
        event.on = request == syscall.ENABLE
        event.failed &= not event.on
        self.run(0, 0)

    def read(self, fd):
        event = self.events[fd]
        self._maybe_refuse("read", event)
        event.total += event.hardware
        if event.type not in (20, 21):
            event.hardware = 0
        return () if event.failed else (event.total, event.enabled_ns, event.running_ns)

    def run(self, ns, count):
        """Time passes, in which each event happens `count` times."""
        for place in {(event.type, event.cpu) for event in self.live()}:
            here = [e for e in self.live() if e.on and not e.failed and (e.type, e.cpu) == place]
            pinned = [event for event in here if event.flags & syscall.PINNED]
            for event in pinned[self.slots :]:
                event.failed = True
            left = max(self.slots - len(pinned), 0) / max(len(here) - len(pinned), 1)
            for event in here:
                share = 1 - event.failed if event in pinned else min(left, 1)
                event.enabled_ns += ns
                event.running_ns += round(ns * share)
                event.hardware += round(count * share)


def ring_record(kind, body, misc=0):
    body += bytes(-len(body) % 8)
    return struct.pack("=IHH", kind, misc, 8 + len(body)) + body


def ring_sample(ip, pid, tid, time_ns, *words, rest=b""):
    return ring_record(9, struct.pack(f"=QiiQ{len(words)}Q", ip, pid, tid, time_ns, *words) + rest)


def ring_other(kind, body, time_ns, misc=0):
    """A record that ends with a pid, a tid and a time, as sample_id_all has it."""
    return ring_record(
        kind, body + bytes(-len(body) % 8) + struct.pack("=iiQ", 1, 1, time_ns), misc
    )


def ring_mapping(path, time_ns, *, build_id=b"", protection=5):
    fixed = struct.pack(
        "=iiQQQB3x20sII", 7, 8, 0x1000, 0x2000, 0x3000, len(build_id), build_id, protection, 2
    )
    return ring_other(10, fixed + path + b"\0", time_ns, misc=bool(build_id) << 14)


TRACEPOINT_FORMAT = """name: example
ID: 7
format:
\tfield:unsigned short common_type;\toffset:0;\tsize:2;\tsigned:0;
\tfield:int common_pid;\toffset:4;\tsize:4;\tsigned:1;

\tfield:struct amdgpu_bo * bo;\toffset:8;\tsize:8;\tsigned:0;
\tfield:int error;\toffset:16;\tsize:4;\tsigned:1;
\tfield:__data_loc char[] ring;\toffset:20;\tsize:4;\tsigned:0;
\tfield:char comm[TASK_COMM_LEN];\toffset:24;\tsize:8;\tsigned:1;
\tfield:__u16 ports[2];\toffset:32;\tsize:4;\tsigned:0;
\tfield:__rel_loc u64[] dst;\toffset:36;\tsize:4;\tsigned:0;

print fmt: "bo=%p", REC->bo
"""
TRACEPOINT_RAW = struct.pack(
    "=8xQiHH8sHHHHQQ4s",
    *(2**64 - 8, -12, 56, 4, b"a\x1b\xff\0junk", 80, 443, 0, 16, 5, 6, b"gfx"),
)
