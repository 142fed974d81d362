"""The GPUs that the driver lists in sysfs. Reading them does not make us a GPU process."""

import os
import re
from typing import NamedTuple

from tracer.records.header import Gpu
from tracer.text import decode

TOPOLOGY = "/sys/class/kfd/kfd/topology"
PCI_DEVICES = "/sys/bus/pci/devices"
_SVM_SUPPORTED = 0x08000000
_MAX_FILE = 64 * 1024
_MAX_DIGITS = 20
# MI300 and its successors can be split into partitions.
_PARTITIONABLE = re.compile(r"gfx(9[45].|125.)")


class Topology(NamedTuple):
    """The GPUs that can be traced, and those that cannot."""

    gpus: list[Gpu]
    hidden: int  # nodes that a device cgroup keeps from us
    without_id: list[Gpu]  # GPUs whose `gpu_id` is missing, so that they cannot be traced


class _Node(NamedTuple):
    """One of the driver's nodes: a GPU, or a partition of one. A missing `gpu_id` is 0."""

    number: int
    gpu_id: int
    name: str
    properties: dict[str, int]

    @property
    def architecture(self) -> str | None:
        version = self.properties.get("gfx_target_version")
        if not version:
            return None
        major, minor, step = version // 10000, version // 100 % 100, version % 100
        return f"gfx{major}{minor:x}{step:x}"

    @property
    def slot(self) -> str | None:
        """Its PCI address without the function, such as "0000:0a:00"."""
        location = self.properties.get("location_id")
        if location is None:
            return None
        domain = self.properties.get("domain", 0)
        bus, device = (location >> 8) & 0xFF, (location >> 3) & 0x1F
        return f"{domain:04x}:{bus:02x}:{device:02x}"

    @property
    def function(self) -> int:
        """Its PCI function or, for a partition, its number, which the driver puts there."""
        return self.properties.get("location_id", 0) & 7


def _read(path: str) -> str:
    """Return a file's text, or "" if it is missing. A hidden node's raise PermissionError."""
    try:
        with open(path, "rb") as file:
            return decode(file.read(_MAX_FILE)).strip("\0 \r\n")
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return ""


def _number(text: str) -> int | None:
    if text.isascii() and text.isdecimal() and len(text) <= _MAX_DIGITS:
        return int(text)
    return None


def _properties(text: str) -> dict[str, int]:
    properties = {}
    for line in text.splitlines():
        words = line.split()
        value = _number(words[1]) if len(words) == 2 else None
        if value is not None and value < 2**64:
            properties[words[0]] = value
    return properties


def _read_node(root: str | os.PathLike[str], number: int) -> _Node | None:
    """Read one node. Return None if it is a CPU."""
    folder = f"{root}/nodes/{number}"
    gpu_id = _number(_read(f"{folder}/gpu_id"))
    name = _read(f"{folder}/name")
    properties = _properties(_read(f"{folder}/properties"))
    if gpu_id == 0 or (gpu_id is None and not properties.get("simd_count")):
        return None
    if gpu_id is None or gpu_id >= 2**32:
        gpu_id = 0
    return _Node(number, gpu_id, name, properties)


def _is_later_partition(node: _Node, nodes: list[_Node]) -> bool:
    """Whether a node's function is really the number of a partition other than the first.

    Older drivers give a GPU's partitions one `unique_id`, and newer ones each its own. A job may
    also see only one of them. So we ask whether PCI has such a function with this node on it.
    """
    if node.function == 0:
        return False
    render_node = f"renderD{node.properties.get('drm_render_minor')}"
    if os.path.exists(f"{PCI_DEVICES}/{node.slot}.{node.function}/drm/{render_node}"):
        return False
    siblings = [other for other in nodes if other.slot == node.slot and other is not node]
    if _PARTITIONABLE.fullmatch(node.architecture or ""):
        return bool(siblings) or os.path.exists(f"{PCI_DEVICES}/{node.slot}.0")
    unique_id = node.properties.get("unique_id")
    return any(other.properties.get("unique_id") == unique_id for other in siblings)


def _describe(node: _Node, *, is_partition: bool) -> Gpu:
    address = None
    if node.slot is not None:
        address = f"{node.slot}.{0 if is_partition else node.function}"
    capability = node.properties.get("capability")
    return Gpu(
        gpu_id=node.gpu_id,
        node=node.number,
        name=node.name or None,
        architecture=node.architecture,
        pci_address=address,
        render_minor=node.properties.get("drm_render_minor"),
        unique_id=node.properties.get("unique_id") or None,
        device_id=node.properties.get("device_id"),
        partition=node.function if is_partition else None,
        # Only the oldest APUs share a node with their CPU; for the others sysfs does not say.
        is_apu=True if node.properties.get("cpu_cores_count") else None,
        has_svm=None if capability is None else bool(capability & _SVM_SUPPORTED),
    )


def scan(root: str | os.PathLike[str] = TOPOLOGY) -> Topology:
    """Read the driver's topology. With no driver it is empty."""
    try:
        names = os.listdir(f"{root}/nodes")
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        names = []
    nodes = []
    hidden = 0
    for number in sorted(int(name) for name in names if _number(name) is not None):
        try:
            node = _read_node(root, number)
        except PermissionError:
            hidden += 1
            continue
        if node is not None:
            nodes.append(node)
    partitioned = {node.slot for node in nodes if _is_later_partition(node, nodes)}
    gpus = [_describe(node, is_partition=node.slot in partitioned) for node in nodes]
    return Topology(
        gpus=[gpu for gpu in gpus if gpu.gpu_id],
        hidden=hidden,
        without_id=[gpu for gpu in gpus if not gpu.gpu_id],
    )


def list_gpus(root: str | os.PathLike[str] = TOPOLOGY) -> list[Gpu]:
    """List the AMD GPUs and partitions that can be traced here, in the driver's order.

    This only reads sysfs, below `root`, and needs no privilege. With no such GPU the list is empty.
    """
    return scan(root).gpus
