"""One forbidden memory access, pieced together from its lines, and what its status word means.

The meanings are those of Linux's Documentation/gpu/amdgpu/debugging.rst.
"""

import re

import attrs

GPU_PAGE_BYTES = 4096

# The bits of PERMISSION_FAULTS.
_NOT_VALID, _NO_READ, _NO_WRITE, _NO_EXECUTE = 1, 2, 4, 8

# The status register reads as zero for all but the first fault of a burst, and as all ones when
# the GPU no longer answers on the bus. The lines that decode it then say nothing true.
_EMPTY_STATUS, _DEAD_STATUS = 0, 0xFFFFFFFF

# The clients of the graphics hub that have the same number on every chip since GFX9.
_GFXHUB_CLIENTS = {4: "CPF", 5: "CPC", 6: "CPG", 8: "TCP", 9: "SQC (inst)", 10: "SQC (data)"}

SHADER, COMMAND_PROCESSOR, COPY_ENGINE = "a shader", "the command processor", "the copy engine"
_UNITS = (
    (re.compile(r"TC[P\d]|SQ[CG]"), SHADER),
    (re.compile(r"CP[FCG]"), COMMAND_PROCESSOR),
    (re.compile(r"SDM"), COPY_ENGINE),
    (re.compile(r"VCN|JPEG|UVD|VCE"), "the video engine"),
    (re.compile(r"[CD]B"), "the graphics pipeline"),
)

_RUNTIME_REASONS = {
    "Page not present": "is not mapped",
    "Write access to a read-only page": "is not writable",
    "Execute access to a page marked NX": "is not executable",
    "MEMORY_APERTURE_VIOLATION": "is beyond the highest legal address",
}


@attrs.define
class Fault:
    """What the log has said of one fault so far. Each later line of the fault adds to it."""

    address: int | None = None
    vmid: int | None = None
    status: int | None = None
    client: str | None = None
    access: str | None = None
    permissions: int | None = None
    walker_error: bool | None = None
    reason: str | None = None  # in the runtime's words
    _fields_seen: set[str] = attrs.field(factory=set, init=False)

    def repeats(self, fields: dict[str, str]) -> bool:
        """Whether a line says again what an earlier one said, and so belongs to another fault."""
        return not self._fields_seen.isdisjoint(fields)

    def learn(self, fields: dict[str, str]) -> None:
        """Take in the groups of one of the fault's lines."""
        self._fields_seen.update(fields)
        if "vmid" in fields:
            self.vmid = int(fields["vmid"])
        if "address" in fields:
            self.address = 0 if fields["address"] == "(nil)" else int(fields["address"], 16)
        if "page" in fields:
            self.address = int(fields["page"]) * GPU_PAGE_BYTES
        if "reason" in fields:
            self.reason = fields["reason"]
        if "status" in fields:
            self._decode(fields["register"], int(fields["status"], 16))
        if self.status in (_EMPTY_STATUS, _DEAD_STATUS):
            return
        self.client = fields.get("client", self.client)
        self.access = fields.get("access", self.access)
        if "rw" in fields and (self.permissions or self.client):  # else the status was empty
            self.access = "write" if int(fields["rw"], 16) else "read"
        if "permissions" in fields:
            self.permissions = int(fields["permissions"], 16)
        if "walker_error" in fields:
            self.walker_error = int(fields["walker_error"], 16) != 0

    def _decode(self, register: str, status: int) -> None:
        self.status = status
        if status in (_EMPTY_STATUS, _DEAD_STATUS):
            return
        # GFX12.1 moved the fields and kept GFX12.0's name for the register. The word holds the
        # fault's vmid, which shows whether the layout is the usual one.
        if register.endswith("_LO32") and _bits(status, 20, 4) != self.vmid:
            return
        self.walker_error = _bits(status, 1, 3) != 0
        self.permissions = _bits(status, 4, 4)
        self.access = "write" if _bits(status, 18, 1) else "read"
        if register.startswith("GC"):
            self.client = _GFXHUB_CLIENTS.get(_bits(status, 9, 9))

    @property
    def gpu_is_gone(self) -> bool:
        """Whether the status shows that the GPU had stopped answering on the bus."""
        return self.status == _DEAD_STATUS

    @property
    def unit(self) -> str | None:
        """The part of the GPU that made the access, in plain words."""
        for names, unit in _UNITS:
            if self.client and names.match(self.client):
                return unit
        return None

    @property
    def problem(self) -> str | None:
        """What was wrong with the address, such as "is not writable"."""
        if self.reason:
            known = (text for words, text in _RUNTIME_REASONS.items() if words in self.reason)
            return next(known, None)
        permissions = self.permissions or 0
        # The bit of the access that was tried is the most exact. A page that is not mapped at all
        # sets it too, so for a write the status cannot tell the two apart.
        if permissions & _NO_WRITE:
            return "is not writable"
        if permissions & _NOT_VALID:
            return "is not mapped"
        if permissions & _NO_EXECUTE:
            return "is not executable"
        if permissions & _NO_READ:
            return "is not readable"
        return None

    @property
    def suspect(self) -> str | None:
        """Whose fault it likely is. None where public reports have not established that."""
        if self.gpu_is_gone:
            return "hardware"
        if self.vmid == 0:
            return "driver"  # no process runs in that address space
        if self.unit == SHADER and self.walker_error is False:
            return "job"
        if self.unit in (COMMAND_PROCESSOR, COPY_ENGINE) and self.walker_error:
            return "driver"
        return None


def _bits(word: int, first: int, count: int) -> int:
    return (word >> first) & ((1 << count) - 1)
