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
FIRST_EVENTS, ALL_EVENTS, LARGE_QUEUES = (1, 3), (1, 10), (1, 18)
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
        detail, _, remedy = device.refusal(error).partition("; ")
        if version:
            detail = f"{device.PATH} opens, but gives no events: {error.strerror}"
            remedy = "check that this job may use the GPU's node in /dev/dri, and see dmesg"
        return Device(Check("device", "gap", detail, remedy), version)
    check = Check("device", "ok", f"{device.PATH} opens and gives events")
    return Device(check, version, gives_events=True)


def check_gpus(topology: Topology) -> Check:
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
    if version is None:
        return Check("driver", "note", f"its version is unknown until {device.PATH} opens")
    name = "KFD {}.{} on Linux {}".format(*version, os.uname().release)
    if version < FIRST_EVENTS:
        return Check("driver", "gap", f"{name} has no events", _NEWER.format("6.1"))
    if version < ALL_EVENTS:
        detail = (
            f"{name} reports resets, VM faults and throttling, but no stall, fault or migration"
        )
        return Check("driver", "gap", detail, _NEWER.format("6.1"))
    if version < LARGE_QUEUES:
        detail = f"{name} has the events, but may queue only 1 KiB, which a storm overflows"
        return Check(
            "driver", "note", detail, "record with --realtime, or " + _NEWER.format("6.13")
        )
    return Check("driver", "ok", name)


def check_xnack(gpus: list[Gpu], noretry: str | None, environment: Mapping[str, str]) -> Check:
    """Without fault retry a GPU has no page faults to report, so silence proves nothing."""
    able = [gpu for gpu in gpus if chips.has_xnack(gpu) is not False]
    if not gpus:
        return Check("xnack", "note", "there is no GPU to ask")
    if not able:
        detail = f"these GPUs ({_models(gpus)}) cannot retry a fault, so none is ever reported"
        return Check("xnack", "note", detail)
    if len(able) < len(gpus):
        others = _models(gpu for gpu in gpus if gpu not in able)
        detail = f"a process has fault retry only if all its GPUs do, and some do not ({others})"
        return Check("xnack", "gap", detail, "give the job only the others' nodes in /dev/dri")
    if noretry == "1" and not all(map(chips.chooses_xnack, able)):
        detail = "amdgpu.noretry is 1, which turns fault retry off, so no page fault is reported"
        return Check("xnack", "gap", detail, "boot with amdgpu.noretry=0, and set HSA_XNACK=1")
    if environment.get("HSA_XNACK") != "1":
        detail = "HSA_XNACK is not 1 here, so a job started here may have no page faults to report"
        return Check("xnack", "gap", detail, "if it uses managed memory, start it with HSA_XNACK=1")
    if noretry != "0" and not all(map(chips.chooses_xnack, able)):
        detail = "HSA_XNACK is 1, but on these GPUs the driver decides on fault retry"
        return Check("xnack", "note", detail, "if no fault is seen, boot with amdgpu.noretry=0")
    return Check("xnack", "ok", "HSA_XNACK is 1, so page faults are reported")


def check_apu(gpus: list[Gpu]) -> Check:
    if apus := [gpu for gpu in gpus if chips.is_apu(gpu)]:
        detail = f"APUs ({_models(apus)}) share the host's memory: expect faults but no migration"
        return Check("apu", "note", detail)
    if without := [gpu for gpu in gpus if gpu.has_svm is False]:
        detail = (
            f"some GPUs ({_models(without)}) have no shared virtual memory, so nothing migrates"
        )
        return Check("apu", "note", detail)
    if not gpus:
        return Check("apu", "note", "there is no GPU to ask")
    return Check("apu", "ok", "no GPU is known as an APU, so memory can migrate")
