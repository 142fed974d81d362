"""The names of the kernel's functions, from /proc/kallsyms."""

import re
import struct

from tracer.host import procfs
from tracer.text import decode

KALLSYMS = "/proc/kallsyms"
MAX_CHAINS = 4096  # whose names are remembered
# An address that is further than this from the symbol before it is in code that has no symbol.
_LARGEST_FUNCTION = 256 << 10
# The top values in a call chain are markers such as "kernel mode from here on".
_FIRST_MARKER = (1 << 64) - 4095
_DIGITS = 16
_FUNCTION = re.compile(rb"^[0-9a-f]{16} [tTwW] (?!__pfx_).*", re.MULTILINE)


def _module_names() -> list[bytes]:
    lines = (procfs.read("/proc/modules") or b"").splitlines()
    return [line.partition(b" ")[0] for line in lines]


class KernelSymbols:
    """A copy of the kernel's table. Reading it takes about a tenth of a second.

    `has_addresses` is False where the kernel hides them from us, and then no frame has a name.
    """

    def __init__(self) -> None:
        self._load()

    def _load(self) -> None:
        self._modules = _module_names()
        lines = _FUNCTION.findall(procfs.read(KALLSYMS) or b"")
        # Addresses are hex of one width, so their order as text is their order as numbers. One
        # text searched by halves takes a third of the memory of a list.
        lines.sort()
        self._table = b"\n" + b"\n".join(lines) + b"\n"
        self.has_addresses = bool(lines) and int(lines[-1][:_DIGITS], 16) != 0
        self._chains: dict[bytes, tuple[str, ...]] = {}

    def refresh(self) -> None:
        """Read the table again if a module has come or gone."""
        if _module_names() != self._modules:
            self._load()

    def address_of(self, function: str) -> int | None:
        """Return a built-in function's address: 0 if it is hidden, or None if there is none."""
        table = self._table
        at = table.find(f" {function}\n".encode())
        if at < 0:
            return None
        start = table.rfind(b"\n", 0, at) + 1
        return int(table[start : start + _DIGITS], 16)

    def copies_of(self, function: str) -> list[str]:
        """Return how a probe names each copy of a function: "module:function", unless built in."""
        ends = re.findall(rb" %s(?:\t\[(\w+)\])?\n" % re.escape(function.encode()), self._table)
        return sorted({f"{decode(module)}:{function}" if module else function for module in ends})

    def names(self, chain: bytes) -> tuple[str, ...]:
        """Return the functions of a sample's call chain, innermost first, with "?" for none."""
        chains = self._chains
        if chain not in chains:
            if len(chains) >= MAX_CHAINS:
                chains.clear()
            chains[chain] = self._name_chain(chain)
        return chains[chain]

    def _name_chain(self, chain: bytes) -> tuple[str, ...]:
        if not self.has_addresses:
            return ()
        addresses = [ip for (ip,) in struct.iter_unpack("=Q", chain) if ip < _FIRST_MARKER]
        # A return address lies just after its call, which may be the last thing in a function.
        calls = addresses[:1] + [address - 1 for address in addresses[1:]]
        return tuple(map(self._name, calls))

    def _name(self, address: int) -> str:
        table, wanted = self._table, b"%016x" % max(address, 0)
        best = None
        low, high = 1, len(table)
        while low < high:
            start = table.rfind(b"\n", 0, (low + high) // 2) + 1
            end = table.index(b"\n", start)
            if table[start : start + _DIGITS] <= wanted:
                best = table[start:end]
                low = end + 1
            else:
                high = start
        if not best or address - int(best[:_DIGITS], 16) > _LARGEST_FUNCTION:
            return "?"
        return decode(best.split()[2])
