"""The list of `doctor`'s checks, and what they come to.

To add a check, write a function that takes no argument, changes nothing and returns a `Check`.
Then name it in `_checks`, at the place where it should be printed.
"""

import os
from collections.abc import Iterator

from tracer.doctor import causes, driver, host, incidents
from tracer.doctor.findings import Check, Examination
from tracer.host.memory import Memory
from tracer.host.settings import read_settings
from tracer.kfd import topology
from tracer.perf.access import refusals


class _Machine:
    """What several checks need to know, read only once."""

    def __init__(self) -> None:
        self.topology = topology.scan()
        self.gpus = self.topology.gpus
        self.device = driver.try_device(self.gpus)
        self.memory = Memory()
        self.perf_refusals = refusals()


def _checks(machine: _Machine) -> Iterator[Check]:
    yield machine.device.check
    yield driver.check_gpus(machine.topology)
    yield driver.check_version(machine.device.version)
    yield host.check_capability()
    yield host.check_container()
    yield host.check_counters(os.path.exists(driver.SYSFS_CLASS))
    yield driver.check_xnack(machine.gpus, read_settings().get("amdgpu.noretry"), os.environ)
    yield driver.check_apu(machine.gpus)
    yield host.check_memory(machine.memory)
    yield host.check_kernel_log()
    yield incidents.check()
    yield host.check_perf(machine.perf_refusals)
    yield causes.check()
    yield host.check_native()
    yield host.check_shim()
    yield host.check_extras()


def examine() -> Examination:
    """Run every check on this machine. Nothing is changed."""
    machine = _Machine()
    checks = list(_checks(machine))
    passed = {check.id for check in checks if check.status == "ok"}
    version = machine.device.version
    has_events = (
        machine.device.gives_events and version is not None and version >= driver.ALL_EVENTS
    )
    can_see = {
        "launched_events": has_events,
        "all_events": has_events and "capability" in passed,
        "causes": "causes" in passed,
        "process_counters": "counters" in passed,
        "host_activity": machine.memory.has_vmstat,
        "kernel_log": "kernel_log" in passed,
        "perf": machine.perf_refusals["user"] is None,
        "runtime": "shim" in passed and version is not None and bool(machine.gpus),
    }
    return Examination(can_see, checks)
