"""The versions of this machine's GPU firmware, and the driver's parameters that were changed."""

import functools
import os
import re

from tracer.host import procfs
from tracer.logs import versions

_MODULE = "/sys/module/amdgpu"
_DEVICES = "/sys/bus/pci/drivers/amdgpu"
_NODES = "/sys/class/kfd/kfd/topology/nodes"

# Each firmware's file in a GPU's fw_version folder. Linux 6.1 has none for MES.
_FILES = {
    "MES": "mes_fw_version",
    "MEC": "mec_fw_version",
    "SDMA": "sdma_fw_version",
    "SMU": "smc_fw_version",
}
# The two that the driver's topology also has, for a container that hides the PCI devices.
_PROPERTIES = {"MEC": "fw_version", "SDMA": "sdma_fw_version"}


def read_versions(root: str = "") -> dict[str, str]:
    """Return the firmware's versions and the changed parameters, named as a host's settings.

    They take a hundred files to read, so they are read again only after the driver is reloaded.
    """
    try:
        loading = os.stat(root + _MODULE).st_ino
    except OSError:
        loading = None
    return dict(_read(root, loading))


@functools.lru_cache(maxsize=1)
def _read(root: str, _loading: int | None) -> dict[str, str]:
    parameters = {}
    for name in versions.PARAMETERS:
        value = procfs.read_text(f"{root}{_MODULE}/parameters/{name.removeprefix('amdgpu.')}")
        if value is not None:
            parameters[name] = value
    found = versions.changed_parameters(parameters)
    for firmware in _FILES:
        numbers = _from_devices(root, firmware) or _from_topology(root, firmware)
        if numbers:  # GPUs of different kinds have different firmware
            spelled = (_spell(firmware, number) for number in sorted(numbers))
            found[versions.FIRMWARE + firmware] = ", ".join(spelled)
    return found


def _from_devices(root: str, firmware: str) -> set[int]:
    numbers = set()
    for device in procfs.listing(root + _DEVICES):
        text = procfs.read_text(f"{root}{_DEVICES}/{device}/fw_version/{_FILES[firmware]}")
        if text and re.fullmatch(r"0x[0-9a-f]{1,8}", text):
            numbers.add(int(text, 16))
    return numbers - {0}  # which is what a GPU without that firmware has


def _from_topology(root: str, firmware: str) -> set[int]:
    if firmware not in _PROPERTIES:
        return set()
    numbers = set()
    for node in procfs.listing(root + _NODES):
        text = procfs.read_text(f"{root}{_NODES}/{node}/properties") or ""
        found = re.search(rf"^{_PROPERTIES[firmware]} ([0-9]{{1,10}})$", text, re.MULTILINE)
        if found:
            numbers.add(int(found[1]))
    return numbers - {0}


def _spell(firmware: str, number: int) -> str:
    """Spell a version as the driver's own messages and people's bug reports do."""
    if firmware == "SMU":
        return ".".join(str(byte) for byte in number.to_bytes(8, "big")[-3:])
    return f"{number:#x}"
