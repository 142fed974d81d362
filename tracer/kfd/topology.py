"""The GPUs that the driver lists in sysfs. Reading them does not make us a GPU process."""

import os
from typing import NamedTuple

from tracer.records.header import Gpu
from tracer.text import decode

TOPOLOGY = "/sys/class/kfd/kfd/topology"
_SVM_SUPPORTED = 0x08000000
_MAX_FILE = 64 * 1024


class Topology(NamedTuple):
    gpus: list[Gpu]
    hidden: int  # nodes that a device cgroup keeps from us
    without_id: list[Gpu]  # GPUs whose `gpu_id` is missing, so that they cannot be traced


def _read(path: str) -> str:
    """The file's text, or none if it is missing. A hidden node's files raise PermissionError."""
    try:
        with open(path, "rb") as file:
            return decode(file.read(_MAX_FILE)).strip("\0 \r\n")
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return ""


def _number(text: str) -> int | None:
    return int(text) if text.isascii() and text.isdecimal() and len(text) <= 20 else None


def _properties(text: str) -> dict[str, int]:
    pairs = (line.split() for line in text.splitlines())
    found = {pair[0]: _number(pair[1]) for pair in pairs if len(pair) == 2}
    return {key: value for key, value in found.items() if value is not None and value < 2**64}


def _architecture(version: int | None) -> str | None:
    if not version:
        return None
    return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"


def _describe(node: int, gpu_id: int, name: str, facts: dict[str, int], shared: bool) -> Gpu:
    address = partition = None
    if (location := facts.get("location_id")) is not None:
        # The driver ORs a partition's number into the PCI function.
        partition, function = (location & 7, 0) if shared else (None, location & 7)
        domain = facts.get("domain", 0)
        address = f"{domain:04x}:{location >> 8 & 0xFF:02x}:{location >> 3 & 31:02x}.{function}"
    capability = facts.get("capability")
    return Gpu(
        gpu_id=gpu_id,
        node=node,
        name=name or None,
        architecture=_architecture(facts.get("gfx_target_version")),
        pci_address=address,
        render_minor=facts.get("drm_render_minor"),
        unique_id=facts.get("unique_id") or None,
        device_id=facts.get("device_id"),
        partition=partition,
        # Only the oldest APUs share a node with their CPU; for the others sysfs does not say.
        is_apu=True if facts.get("cpu_cores_count") else None,
        has_svm=None if capability is None else bool(capability & _SVM_SUPPORTED),
    )


def _device(facts: dict[str, int]) -> tuple[int | None, ...]:
    return facts.get("domain"), facts.get("location_id", 0) >> 3, facts.get("unique_id")


def scan(root: str | os.PathLike[str] = TOPOLOGY) -> Topology:
    try:
        names = os.listdir(f"{root}/nodes")
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        names = []
    nodes, hidden = [], 0
    for node in sorted(number for name in names if (number := _number(name)) is not None):
        try:
            gpu_id, name, text = (
                _read(f"{root}/nodes/{node}/{file}") for file in ("gpu_id", "name", "properties")
            )
        except PermissionError:
            hidden += 1
            continue
        number, facts = _number(gpu_id), _properties(text)
        if number or (number is None and facts.get("simd_count")):
            nodes.append((node, number if number and number < 2**32 else 0, name, facts))
    devices = [_device(facts) for *_, facts in nodes]
    gpus = [_describe(*node, shared=devices.count(_device(node[3])) > 1) for node in nodes]
    return Topology([g for g in gpus if g.gpu_id], hidden, [g for g in gpus if not g.gpu_id])


def list_gpus(root: str | os.PathLike[str] = TOPOLOGY) -> list[Gpu]:
    """The GPUs and partitions that can be traced here, in the driver's order."""
    return scan(root).gpus
