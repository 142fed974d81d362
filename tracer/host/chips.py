"""What follows from a GPU's architecture, where sysfs does not say."""

import re

from tracer.records.header import Gpu

_MI300A = 0x74A0  # its architecture, gfx942, is also that of the discrete MI300X
_APUS = re.compile(r"gfx(801|810|90[29c]|1013|103[356]|1103|115[0-3])")
# XNACK is a GPU's ability to retry an access once the driver has mapped the page.
_WITH_XNACK = re.compile(r"gfx9..")
_WITHOUT_XNACK = re.compile(r"gfx([678].|1[01].|120).")
_XNACK_FOR_EACH_PROCESS = re.compile(r"gfx9(0a|[45].)")


def is_mi300a(gpu: Gpu) -> bool:
    """Whether it is the Instinct GPU that shares its memory with its CPUs."""
    return gpu.device_id == _MI300A


def is_apu(gpu: Gpu) -> bool:
    """Whether it is known to share the host's memory, so that nothing migrates."""
    return bool(gpu.is_apu or is_mi300a(gpu) or _APUS.fullmatch(gpu.architecture or ""))


def has_xnack(gpu: Gpu) -> bool | None:
    """Whether the driver can retry its faults. None for an architecture that we do not know."""
    if _WITH_XNACK.fullmatch(gpu.architecture or ""):
        return True
    if _WITHOUT_XNACK.fullmatch(gpu.architecture or ""):
        return False
    return None


def chooses_xnack(gpu: Gpu) -> bool:
    """Whether each process may choose. On other GPUs, `amdgpu.noretry` decides for all."""
    return bool(_XNACK_FOR_EACH_PROCESS.fullmatch(gpu.architecture or ""))
