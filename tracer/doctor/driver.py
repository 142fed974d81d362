"""The checks of the driver and its GPUs. They try what a trace would, and guess as little."""

import collections
import os
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tracer.doctor.findings import Check
from tracer.host import chips
from tracer.kfd import device
from tracer.kfd.topology import Topology
from tracer.records.header import Gpu
from tracer.text import plural

SYSFS_CLASS = "/sys/class/kfd"
Version = tuple[int, int]
# The versions of the driver's interface from which it has each of these.
FIRST_EVENTS = (1, 3)
ALL_EVENTS = (1, 10)
LARGE_QUEUES = (1, 18)
_NEWER = "move to Linux {} or later, or to AMD's own amdgpu-dkms package"


def _models(gpus: Iterable[Gpu]) -> str:
    models = collections.Counter(gpu.architecture or gpu.name or "unknown" for gpu in gpus)
    return ", ".join(f"{number} of {model}" for model, number in models.items())


class Device(NamedTuple):
    """What came of opening the driver's device. `version` is None if it did not open."""

    check: Check
    version: Version | None = None
    gives_events: bool = False


def try_device(gpus: list[Gpu]) -> Device:
    """Open the device and ask for the first GPU's events, as a trace would."""
    if not os.path.exists(device.PATH) and not os.path.exists(SYSFS_CLASS):
        detail = f"there is no {device.PATH}, and the amdgpu driver is not loaded"
        remedy = "with an AMD GPU, run sudo modprobe amdgpu; without one, try kfd-tracer demo"
        return Device(Check("device", "gap", detail, remedy))
    version = None
    try:
        with device.opened() as kfd:
            version = device.version(kfd)
            if not gpus or version < FIRST_EVENTS:
                return Device(Check("device", "ok", f"{device.PATH} opens"), version)
            os.close(device.open_events(kfd, gpus[0].gpu_id))
    except OSError as error:
        refusal = device.open_error(error)
        detail, remedy = refusal.cause, refusal.remedy or ""
        if version:
            detail = f"{device.PATH} opens, but gives no events: {error.strerror}"
            remedy = "check that this job may use the GPU's node in /dev/dri, and see dmesg"
        return Device(Check("device", "gap", detail, remedy), version)
    check = Check("device", "ok", f"{device.PATH} opens and gives events")
    return Device(check, version, gives_events=True)


def check_gpus(topology: Topology) -> Check:
    """Say which GPUs can be traced, and whether any are hidden from us."""
    found = f"{plural(len(topology.gpus), 'GPU')}: {_models(topology.gpus)}"
    if topology.hidden:
        detail = f"a device cgroup hides {plural(topology.hidden, 'GPU')}"
        remedy = "in a container, add --device /dev/dri; under Slurm, ask for them with --gpus"
        return Check("gpus", "gap", f"{found}; {detail}" if topology.gpus else detail, remedy)
    if topology.without_id:
        detail = f"{plural(len(topology.without_id), 'GPU')} with no gpu_id cannot be traced"
        return Check("gpus", "gap", detail, "see dmesg for amdgpu's errors")
    if not topology.gpus:
        remedy = "on a cluster, run this on a GPU node; recordings can be read anywhere"
        return Check("gpus", "gap", "the driver lists no AMD GPU", remedy)
    return Check("gpus", "ok", found)


def check_version(version: Version | None) -> Check:
    """Say which events this version of the driver's compute interface, KFD, can report."""
    if version is None:
        return Check("driver", "note", f"its version is unknown until {device.PATH} opens")
    major, minor = version
    name = f"the compute driver (KFD {major}.{minor}) on Linux {os.uname().release}"
    if version < FIRST_EVENTS:
        return Check("driver", "gap", f"{name} reports no events", _NEWER.format("6.1"))
    if version < ALL_EVENTS:
        detail = (
            f"{name} reports resets, forbidden memory accesses and throttling, "
            "but no stall, fault or migration"
        )
        return Check("driver", "gap", detail, _NEWER.format("6.1"))
    if version < LARGE_QUEUES:
        detail = f"{name} may hold only 1 KiB of unread events, so a burst can lose some"
        remedy = f"record with --realtime, or {_NEWER.format('6.13')}"
        return Check("driver", "note", detail, remedy)
    return Check("driver", "ok", name)


def check_xnack(gpus: list[Gpu], noretry: str | None, environment: Mapping[str, str]) -> Check:
    """Say whether a job started here would have GPU page faults to report.

    A GPU has those only if it may retry an access once the page is there, which AMD calls XNACK.
    No other check speaks of page faults, so that none can contradict this one.
    """
    if not gpus:
        return Check("xnack", "note", "there is no GPU to ask")
    able = [gpu for gpu in gpus if chips.has_xnack(gpu) is not False]
    if not able:
        detail = (
            f"these GPUs ({_models(gpus)}) cannot retry a memory access (XNACK), "
            "so no page fault is ever reported"
        )
        return Check("xnack", "note", detail)
    if len(able) < len(gpus):
        others = _models(gpu for gpu in gpus if gpu not in able)
        detail = (
            "a process has page faults only if all of its GPUs can retry a memory access "
            f"(XNACK), and some cannot ({others})"
        )
        return Check("xnack", "gap", detail, "give the job only the others' nodes in /dev/dri")
    driver_decides = not all(map(chips.chooses_xnack, able))
    if noretry == "1" and driver_decides:
        detail = "amdgpu.noretry is 1, which turns XNACK off, so no page fault is reported"
        return Check("xnack", "gap", detail, "boot with amdgpu.noretry=0, and set HSA_XNACK=1")
    asked = environment.get("HSA_XNACK")
    if noretry == "0" and asked not in ("0", "1"):
        detail = "amdgpu.noretry is 0, which turns XNACK on by default, so page faults are reported"
        return Check("xnack", "ok", detail)
    if asked != "1":
        detail = "HSA_XNACK is not 1 here, so a job started here may have no page faults to report"
        return Check("xnack", "gap", detail, "if it uses managed memory, start it with HSA_XNACK=1")
    if noretry != "0" and driver_decides:
        detail = "HSA_XNACK is 1, but on these GPUs the driver decides whether XNACK is on"
        return Check("xnack", "note", detail, "if no fault is seen, boot with amdgpu.noretry=0")
    return Check("xnack", "ok", "HSA_XNACK is 1, so page faults are reported")


def check_apu(gpus: list[Gpu]) -> Check:
    """Say whether memory can migrate between the host and these GPUs."""
    if not gpus:
        return Check("apu", "note", "there is no GPU to ask")
    apus = [gpu for gpu in gpus if chips.is_apu(gpu)]
    if apus:
        detail = f"APUs ({_models(apus)}) share the host's memory, so expect no migration"
        return Check("apu", "note", detail)
    unshared = [gpu for gpu in gpus if gpu.has_svm is False]
    if unshared:
        models = _models(unshared)
        detail = f"some GPUs ({models}) have no shared virtual memory, so expect no migration"
        return Check("apu", "note", detail)
    return Check("apu", "ok", "no GPU is known to share the host's memory, so memory can migrate")
