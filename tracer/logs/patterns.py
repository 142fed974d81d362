"""The one table of messages that mean something, from amdgpu, the kernel and the ROCm runtime.

The wording is that of the driver's source in Linux 6.1, 6.12 and 7.3, and of older releases where
public reports still show it. A pattern must match from the start of the message, after the
driver's own prefixes, so that a task's name inside one message cannot pass for another message.
The messages of one incident are listed in the order in which they are printed.
"""

import enum
import re

import attrs

MAX_TEXT = 1024  # the kernel's own limit for a line


class Role(enum.Enum):
    """What a message does to the incident that its pattern names."""

    OCCURS = enum.auto()  # it happened once more
    SHOWS = enum.auto()  # it is going on: joins the incident, or opens one if the start was cut off
    FOLLOWS = enum.auto()  # mostly the after-effect of another failure; by itself like SHOWS
    DETAIL = enum.auto()  # says more about the incident, and means nothing without one
    RECOVERED = enum.auto()
    FAILED = enum.auto()  # the recovery did
    PROCESS = enum.auto()  # names the process of the message before it
    FRAME = enum.auto()  # a stack frame or work item of the driver, under a hung task or a crash
    VERSION = enum.auto()  # a boot line, whose groups are versions


def _compile(regex: str) -> re.Pattern[str]:
    return re.compile(regex)


@attrs.frozen
class Pattern:
    """One kind of message. `cause` tells apart the kinds of one incident, such as MES and HWS."""

    id: str | None
    role: Role
    regex: re.Pattern[str] = attrs.field(converter=_compile)
    cause: str | None = None


@attrs.frozen
class Message:
    """A line that matched. `fields` are the pattern's groups that took part, up to `end`."""

    pattern: Pattern
    pci_address: str | None
    fields: dict[str, str]
    end: int


_PCI = r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]"
_HEX = r"0x[0-9a-fA-F]{1,16}"
_NUMBER = r"\d{1,10}"
_TASK = (
    rf"(?P<name>.{{0,32}}?) ?pid (?P<pid>{_NUMBER})"
    rf"(?: thread .{{0,32}}? ?pid (?P<tid>{_NUMBER}))?"
)
_SOCKET = r"(?:socket: \d+, die: \d+,? )?"
_NODE = r"by GPU node-(?P<node>\d{1,5})"

_PREFIXES = re.compile(
    rf"""
    (?: amdgpu\ (?P<pci>{_PCI}): )?
    (?: \s* (?: amdgpu: | kfd\ kfd: | \[drm\] | \*ERROR\* | \{{\d+\}} | AER:
              | \[drm:[\w.]+(?:\ \[\w+\])?\] ) ){{0,6}}
    \s*
    """,
    re.VERBOSE,
)

_FAULTS = (
    Pattern(
        "vm-fault",
        Role.OCCURS,
        r"\[(?P<hub>(?:gfx|mm)hub\d*)\] (?:no-retry |retry |VMC )?page fault \("
        r"(?:src_id:\d+ ring:\d+ vm_?id:(?P<vmid>\d{1,3})(?: pas_?id:(?P<pasid>\d{1,10}))?"
        rf"(?:, for process {_TASK})?)?",
    ),
    Pattern("vm-fault", Role.OCCURS, rf"GPU fault detected: \d+ {_HEX}(?: for process {_TASK})?"),
    # After a ring's timeout, the same words name the process whose work it was.
    Pattern(
        "vm-fault",
        Role.PROCESS,
        rf"(?:(?:for|in|Process information:) process|Process) {_TASK}(?!\d| got)",
    ),
    Pattern(
        "vm-fault", Role.SHOWS, rf"(?:in page starting at address|at page) (?P<address>{_HEX}) from"
    ),
    Pattern(
        "vm-fault",
        Role.SHOWS,
        r"(?P<register>(?:GC|MM)?VM_L2_PROTECTION_FAULT_STATUS(?:_LO32)?): ?"
        r"(?P<status>0x[0-9a-fA-F]{8})",
    ),
    Pattern("vm-fault", Role.SHOWS, r"Faulty UTCL2 client ID: (?P<client>.{1,24}?) \(0x"),
    Pattern("vm-fault", Role.DETAIL, r"MORE_FAULTS: 0x|cookie node_id|VM_CONTEXT1_PROTECTION_F"),
    Pattern("vm-fault", Role.SHOWS, rf"WALKER_ERROR: (?P<walker_error>{_HEX})"),
    Pattern("vm-fault", Role.SHOWS, rf"PERMISSION_FAULTS: (?P<permissions>{_HEX})"),
    Pattern("vm-fault", Role.DETAIL, r"MAPPING_ERROR: 0x"),
    Pattern("vm-fault", Role.DETAIL, rf"RW: (?P<rw>{_HEX})"),
    Pattern(  # GFX8 and older
        "vm-fault",
        Role.SHOWS,
        rf"VM fault \({_HEX}, vmid (?P<vmid>\d{{1,3}})(?:, pasid \d+)?\) "
        rf"at page (?P<page>{_NUMBER}), (?P<access>read|write) from (?:'(?P<client>\w{{1,4}})')?",
    ),
)

_RESETS = (
    Pattern(
        "gpu-reset", Role.OCCURS, r"GPU (?:reset|jobs stop) begin!(?:\. Source: +(?P<source>\d))?"
    ),
    # The driver also resets a GPU in these ways when it loads, and at a suspend.
    Pattern(
        "gpu-reset",
        Role.DETAIL,
        r"(?:MODE[12]|BACO|GPU (?:smu |psp )?mode[12]) reset|ASIC reset failed"
        r"|resume of IP block <\w+> failed",
    ),
    Pattern("gpu-reset", Role.SHOWS, r"GPU reset succeeded, (?P<resuming>trying to resume)"),
    Pattern("gpu-reset", Role.SHOWS, r"(?P<vram_lost>VRAM is lost)"),
    Pattern("gpu-reset", Role.RECOVERED, r"GPU reset\(\d+\) succe"),
    Pattern(
        "gpu-reset",
        Role.FAILED,
        r"GPU reset\(\d+\) failed|GPU reset end with ret = -|GPU Recovery Failed",
    ),
)

_HANGS = (
    Pattern("scheduler-hang", Role.OCCURS, r"MES(?:\([\d, ]+\))? failed to respon", "MES"),
    Pattern(
        "scheduler-hang",
        Role.SHOWS,
        r"MES might be in unrecoverable state|MES(?:\([\d, ]+\))? ring buffer is full"
        r"|failed to remove (?:hardware )?queue from MES",
        "MES",
    ),
    Pattern("scheduler-hang", Role.OCCURS, r"qcm fence wait loop timeout expired", "HWS"),
    Pattern(
        "scheduler-hang",
        Role.SHOWS,
        r"The cp might be in an unrecoverable state|cp queue preemption time out"
        r"|(?:HIQ MQD's queue_doorbell_id0 is not 0, )?Queue preemption time out"
        r"|(?:XCC \d+: )?Queue preemption failed for queue",
        "HWS",
    ),
    Pattern(
        "scheduler-hang",
        Role.RECOVERED,
        rf"Queues reset on process (?P<name>.{{0,32}}?) tid (?P<pid>{_NUMBER})",
    ),
    Pattern(
        "scheduler-hang",
        Role.FOLLOWS,
        r"Failed to evict (?:process queues|queue \d|queues of)|Failed to quiesce KFD",
    ),
    Pattern(
        "scheduler-hang",
        Role.DETAIL,
        r"(?:\w+: )?Failed to resume KFD|Failed to restore (?:process )?queue"
        r"|Didn't find vmid for|failed to (?:unmap legacy queue|reg_write_reg_wait)",
    ),
    Pattern(
        "ring-timeout",
        Role.OCCURS,
        r"ring (?P<ring>[\w.]{1,32}) timeout, (?:(?P<recovered>but soft recovered)|(?:last )?sig)",
    ),
    Pattern("ring-timeout", Role.DETAIL, r"Starting [\w.]+ ring reset"),
    Pattern("ring-timeout", Role.FAILED, r"Ring (?P<ring>[\w.]{1,32}) reset fail"),
    Pattern("ring-timeout", Role.RECOVERED, r"Ring (?P<ring>[\w.]{1,32}) reset succe"),
    Pattern(
        "ring-timeout",
        Role.DETAIL,
        r"device wedged, (?:(?P<recovered>but (?:recovered|no recovery needed))|needs recovery)"
        r"|GPU recovery disabled",
    ),
    Pattern(
        "smu-hang",
        Role.OCCURS,
        r"SMU: I'm not done with your previous command|SMU: No response|SMU is in hanged state",
    ),
    Pattern("smu-hang", Role.FOLLOWS, r"Failed to export SMU\w* metrics table"),
)

# The kernel's own reports. They are about the GPU only if a frame of the driver's follows.
_WITH_STACKS = (
    Pattern(
        "driver-crash",
        Role.OCCURS,
        r"BUG: (?:kernel NULL pointer|unable to handle)|kernel BUG at |Unable to handle kernel ",
        "oops",
    ),
    # Every kind of oops has a line such as "divide error: 0000 [#1]".
    Pattern("driver-crash", Role.SHOWS, r"[\w ,:-]{1,100}: [0-9a-f]{4,16} \[#\d+\]", "oops"),
    Pattern(
        "driver-crash",
        Role.OCCURS,
        r"(?:(?:NMI )?watchdog: )?(?:CPU\d+: )?Watchdog detected hard LOCKUP"
        r"|(?:rcu: )?INFO: rcu_\w+ (?:self-)?detected stalls? on CPU",
        "lockup",
    ),
    Pattern("driver-crash", Role.DETAIL, r"Kernel panic - not syncing"),
    Pattern(
        "driver-crash",
        Role.OCCURS,
        rf"(?:NMI )?watchdog: BUG: soft lockup - CPU#\d+ stuck for (?P<seconds>{_NUMBER})s! "
        rf"\[(?P<name>.{{1,32}}):(?P<pid>{_NUMBER})\]",
        "lockup",
    ),
    Pattern(
        "driver-crash",
        Role.PROCESS,
        rf"CPU: \d+ (?:UID: \d+ )?PID: (?P<pid>{_NUMBER}) Comm: (?P<name>.{{1,32}}?) "
        r"(?:Kdump|Not tainted|Tainted)",
    ),
    Pattern(
        "hung-task",
        Role.OCCURS,
        rf"INFO: task (?P<name>.{{1,32}}?):(?P<pid>{_NUMBER}) blocked (?:in I/O wait )?"
        rf"for more than (?P<seconds>{_NUMBER}) seconds",
    ),
    Pattern(
        "hung-task",
        Role.FRAME,
        r"(?:Workqueue: \S+ |R?IP: (?:0010:)?|pc : )?(?:\[<[0-9a-f]+>\] )?(?P<function>[\w.]{1,80})"
        r"(?:\+0x[0-9a-f]+/0x[0-9a-f]+)? \[amdgpu[ \]]",
    ),
)

_LIMITS = (
    Pattern("svm-limit", Role.OCCURS, r"SVM mapping failed, exceeds resident system memory limit"),
    Pattern(
        "runlist-oversubscribed",
        Role.OCCURS,
        r"Runlist is getting oversubscribed(?: due to (?P<cause>[^.]{1,160}))?",
    ),
    Pattern(
        "slow-restore",
        Role.OCCURS,
        r"workqueue: (?P<cause>svm_range_restore_work|amdgpu_amdkfd_restore_userptr_worker"
        r"|restore_process_worker) (?:\[amdgpu\] )?hogged CPU for >\d+us (?P<total>\d{1,18}) times",
    ),
    Pattern(
        "queue-buffer-freed",
        Role.OCCURS,
        rf"Freeing queue vital buffer (?P<buffer>{_HEX}), queue evicted",
    ),
    Pattern(
        "oom-kill",
        Role.OCCURS,
        r"(?:Memory (?P<cause>cgroup) out|Out) of memory(?: \(\w+\))?: "
        rf"Killed process (?P<pid>{_NUMBER}) \((?P<name>.{{0,32}}?)\)(?: |,|$)",
    ),
    Pattern(
        "throttled",
        Role.OCCURS,
        r"WARN: GPU (?:is throttled|(?P<hot>thermal) throttling temperature reached), expect",
    ),
)

_HARDWARE = (
    Pattern(
        "hardware-error",
        Role.OCCURS,
        rf"{_SOCKET}[1-9]\d* (?:new )?(?P<cause>correctable|uncorrectable|deferred) hardware "
        r"errors detected in (?!total)(?P<block>\w{1,24})",
    ),
    Pattern(
        "hardware-error",
        Role.SHOWS,
        r"[uU]ncorrectable hardware error\(|poison is consumed|Poison detected in"
        r"|(?:GPU reset for )?(?:\w+ )?RAS poison consumption",
        "uncorrectable",
    ),
    Pattern("hardware-error", Role.SHOWS, r"(?:RAS p|P)oison is created", "deferred"),
    Pattern(
        "hardware-error",
        Role.OCCURS,
        r"Saved bad pages \d+ reaches threshold|RAS records:\d+ exceed threshold",
        "bad pages",
    ),
    Pattern(
        "hardware-error",
        Role.OCCURS,
        r"ERROR: GPU (?:over temperature range|HW Critical Temperature Fault)",
        "overheated",
    ),
    Pattern(
        "hardware-error",
        Role.SHOWS,
        r"device lost from bus|SMU: (?:bus error for message|response:0xFFFFFFFF)"
        r"|Unable to change power state from \w+ to D0, device inaccessible",
        "lost",
    ),
    Pattern(
        "hardware-error",
        Role.OCCURS,
        r"(?:PCIe|CXL) Bus Error: severity=Correct",
        "link correctable",
    ),
    Pattern("hardware-error", Role.OCCURS, r"(?:PCIe|CXL) Bus Error: severity=Uncorrect", "link"),
    Pattern("hardware-error", Role.SHOWS, r"PCI error: detected callback", "link"),
    Pattern(  # from the port above the device, which need not be a GPU
        "hardware-error",
        Role.SHOWS,
        rf"pcieport {_PCI}: AER: (?:Multiple )?Uncorrect\w+ \([\w-]+\) error "
        rf"(?:received:|message received from) (?P<device>{_PCI})",
        "link",
    ),
)

_BOOT = (
    Pattern(None, Role.VERSION, r"Linux version (?P<kernel>\d\S{0,80})"),
    Pattern(None, Role.VERSION, r"(?:Kernel c|C)ommand line: (?P<command_line>.*)"),
    Pattern(None, Role.VERSION, r"amdgpu version: (?P<package>\S{1,80})"),
    Pattern(None, Role.VERSION, r"Initialized amdgpu (?P<drm>\d[\d.]{1,16})"),
    Pattern(
        None,
        Role.VERSION,
        rf"smu driver if version = .{{0,120}}, (?:smu fw )?version = {_HEX} "
        r"\((?P<smu>[\d.]{1,16})\)",
    ),
    Pattern(
        None,
        Role.VERSION,
        rf"MES firmware reports incorrect version in ucode binary \({_HEX} vs (?P<mes>{_HEX})\)",
    ),
)

# What the ROCm runtime prints on a job's stderr. A job's logger may put anything before it.
RUNTIME = (
    Pattern(
        "vm-fault",
        Role.OCCURS,
        rf"Memory access fault {_NODE}.{{0,60}}? on address (?P<address>{_HEX}|\(nil\))"
        r"(?:.{0,40}?Reason: (?P<reason>[^.]{1,80}))?",
    ),
    Pattern(
        "gpu-reset",
        Role.OCCURS,
        rf"HW Exception {_NODE}.{{0,60}}?reason ?: ?(?P<cause>GPU Hang|\w{{1,16}})",
    ),
    Pattern(
        "vm-fault",
        Role.OCCURS,
        r"aborting with error ?: HSA_STATUS_ERROR_(?P<reason>MEMORY_(?:APERTURE_VIOLATION|FAULT))",
    ),
    Pattern(
        "queue-error", Role.OCCURS, r"aborting with error ?: (?P<cause>HSA_STATUS_ERROR\w{0,60})"
    ),
    Pattern("queue-error", Role.OCCURS, r"Queue aborting with (?P<cause>status: 0x[0-9a-f]{1,8})"),
    Pattern(None, Role.PROCESS, r"Kernel Name: (?P<kernel>\S.{0,200})"),
)
KERNEL = (*_FAULTS, *_RESETS, *_HANGS, *_WITH_STACKS, *_LIMITS, *_HARDWARE, *_BOOT)

# Every line that matters holds one of these, unless somebody has cut the driver's prefixes off.
KERNEL_KEYWORDS = (
    b"amdgpu",
    b"VRAM is lost",
    b"[TTM]",
    b"Killed process",
    b"INFO: task",
    b" BUG",
    b" [#",
    b"hogged CPU",
    b"AER: ",
    b"Linux version",
)
RUNTIME_KEYWORDS = (b"by GPU node-", b"aborting with ", b"Kernel Name: ")

_FROM_DRIVER = re.compile(r"amdgpu|amdkfd|^kfd[ :]|^\[TTM\]")


def match(text: str) -> Message | None:
    """Return what a line of the kernel log means, or None if it is in no pattern."""
    text = text[:MAX_TEXT]
    prefixes = _PREFIXES.match(text)
    assert prefixes, "every part of the prefix is optional"
    start = prefixes.end()
    for pattern in KERNEL:
        found = pattern.regex.match(text, start)
        if found:
            return Message(pattern, prefixes["pci"], _fields(found), found.end())
    return None


def match_runtime(text: str) -> Message | None:
    """Return what a line of a job's stderr means, or None if the runtime did not write it."""
    for pattern in RUNTIME:
        found = pattern.regex.search(text, 0, MAX_TEXT)
        if found:
            return Message(pattern, None, _fields(found), found.end())
    return None


def pci_address(text: str) -> str | None:
    """Return the address of the GPU that a line of the driver's begins with."""
    prefixes = _PREFIXES.match(text)
    return prefixes["pci"] if prefixes else None


def is_from_driver(text: str) -> bool:
    """Whether a line of the kernel log is the GPU driver's, or mentions it."""
    return _FROM_DRIVER.search(text) is not None


def is_relevant(text: str) -> bool:
    """Whether a line of the kernel log is worth keeping, live or from a file."""
    return is_from_driver(text) or match(text) is not None


def _fields(found: re.Match[str]) -> dict[str, str]:
    return {name: value for name, value in found.groupdict().items() if value is not None}
