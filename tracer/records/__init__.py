"""The typed records of a trace. Each is a frozen attrs class; see docs/records.md."""

from tracer import lazy
from tracer.records.base import Generic, Record
from tracer.records.causes import Invalidation, StallCause
from tracer.records.host import (
    HostActivity,
    HostSettings,
    KernelLog,
    Mapping,
    Process,
    ProcessCounters,
    ProcessExit,
)
from tracer.records.kfd import (
    Dropped,
    FaultEnd,
    FaultStart,
    MigrateEnd,
    MigrateStart,
    Migration,
    PageFault,
    ProcessEnd,
    ProcessStart,
    QueueEvict,
    QueueRestore,
    ResetEnd,
    ResetStart,
    Stall,
    Throttle,
    Unmap,
    VmFault,
)
from tracer.records.marks import Mark
from tracer.records.perf import Counter, Sample, TaskName
from tracer.records.runtime import (
    Allocation,
    ApiCall,
    CodeObjectLoad,
    CodeObjectUnload,
    Copy,
    DispatchCounters,
    Free,
    Kernel,
    KernelSymbol,
)
from tracer.records.stream import Lost, Notice, Unknown

__all__ = [
    "Allocation",
    "ApiCall",
    "CodeObjectLoad",
    "CodeObjectUnload",
    "Copy",
    "Counter",
    "DispatchCounters",
    "Dropped",
    "FaultEnd",
    "FaultStart",
    "Free",
    "Generic",
    "HostActivity",
    "HostSettings",
    "Invalidation",
    "Kernel",
    "KernelLog",
    "KernelSymbol",
    "Lost",
    "Mapping",
    "Mark",
    "MigrateEnd",
    "MigrateStart",
    "Migration",
    "Notice",
    "PageFault",
    "Process",
    "ProcessCounters",
    "ProcessEnd",
    "ProcessExit",
    "ProcessStart",
    "QueueEvict",
    "QueueRestore",
    "Record",
    "ResetEnd",
    "ResetStart",
    "Sample",
    "Stall",
    "StallCause",
    "TaskName",
    "Throttle",
    "Unknown",
    "Unmap",
    "VmFault",
]

lazy.list_public_names(__name__)
