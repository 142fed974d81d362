"""The `gpu=` term, which narrows an IOMMU's event to the traffic of one GPU."""

import os
import re

from tracer.errors import UnavailableError
from tracer.kfd.topology import list_gpus
from tracer.perf import pmus

_PCI = re.compile(r"(?:([0-9a-f]{4,8}):)?([0-9a-f]{2}):([01][0-9a-f])\.([0-7])")


def _pci_address(gpu_id: int) -> str:
    gpus = list_gpus(root=pmus.SYSFS / "class/kfd/kfd/topology")
    for gpu in gpus:
        if gpu.gpu_id == gpu_id and gpu.pci_address:
            return gpu.pci_address
    known = ", ".join(str(gpu.gpu_id) for gpu in gpus) or "none"
    raise UnavailableError(
        f"no GPU with a PCI address has the id {gpu_id} (ids here: {known})",
        remedy="give one from kfd-tracer list, or an address such as gpu=0000:c1:00.0",
    )


def narrow(candidates: list[pmus.Pmu], gpu: str) -> tuple[pmus.Pmu, pmus.Terms]:
    """Return the IOMMU that a GPU is behind, and the terms that pick the GPU out.

    `gpu` is its id or its PCI address.
    """
    if not all(pmus.IOMMU.fullmatch(pmu.name) for pmu in candidates):
        raise ValueError(
            "gpu= is a term of amd_iommu only, as in amd_iommu/mem_trans_total,gpu=ID/"
        )
    is_id = re.fullmatch(r"[0-9]{1,10}", gpu)
    found = _PCI.fullmatch(_pci_address(int(gpu)) if is_id else gpu.lower())
    if not found:
        raise ValueError(f"gpu= needs a GPU's id or PCI address, such as 0000:c1:00.0, not {gpu!r}")
    domain, bus, slot, function = found.groups("0000")
    address = f"{domain}:{bus}:{slot}.{function}"
    link = pmus.SYSFS / "bus/pci/devices" / address / "iommu"
    behind = re.fullmatch(r"ivhd(\d+)", os.path.basename(os.path.realpath(link)))
    if not behind:
        raise UnavailableError(
            f"there is no device {address} behind an AMD IOMMU",
            remedy="check it with kfd-tracer list",
        )
    # The older, unnumbered PMU is the first IOMMU.
    names = {f"amd_iommu_{behind[1]}"}
    if behind[1] == "0":
        names.add("amd_iommu")
    for pmu in candidates:
        if pmu.name in names:
            device_id = int(bus, 16) << 8 | int(slot, 16) << 3 | int(function)
            return pmu, [("devid", hex(device_id)), ("devid_mask", "0xffff")]
    raise UnavailableError(
        f"{address} is behind amd_iommu_{behind[1]}, not {candidates[0].name}",
        remedy="name that PMU, if kfd-tracer list shows it",
    )
