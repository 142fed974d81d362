"""Any text is a list of events that can be packed, or one printable line about why it is not."""

import atexit
import functools
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

from support import perf
from tracer.errors import UnavailableError
from tracer.perf import names, pmus, syscall


@functools.cache
def _machine():
    root = perf.write_sysfs(Path(tempfile.mkdtemp(prefix="kfd-tracer-fuzz-")))
    (tracepoint := root / "kernel/tracing/events/amdgpu/amdgpu_bo_move").mkdir(parents=True)
    (tracepoint / "id").write_text("7\n")
    atexit.register(shutil.rmtree, root)
    return root


def check(data: bytes) -> None:
    try:
        with mock.patch.object(pmus, "SYSFS", _machine()):
            groups = names.parse(os.fsdecode(data[1:]), sampling=data[:1] == b"s")
    except (ValueError, UnavailableError) as error:
        # Python's own complaints, such as a bad literal for int(), would not help the user.
        assert type(error) in (ValueError, UnavailableError)
        assert str(error).isprintable() and "int()" not in str(error), ascii(str(error))
        return
    found = [event for group in groups for event in group]
    assert 0 < len({event.name for event in found}) == len(found) <= names.MAX_EVENTS
    for event in found:
        syscall.pack(event, syscall.Mode(period=event.period or event.frequency_hz or 0))
        assert event.name.isprintable(), ascii(event.name)


def seeds() -> list[bytes]:
    return [
        b"cpage-faults:u,cs,r1a8,L1-dcache-load-misses",
        b"c{cycles,instructions:k}:D",
        b"ccpu/event=0x1c0,umask=2,edge,name='a,b'/u,cpu/choose,umask=1/",
        b"camd_iommu/mem_trans_total,gpu=53912/,amd_iommu_1/csource=5,gpu=c3:00.0/",
        b"camdgpu*/xgmi_link0_data_outbound/,energy-pkg",
        b"spage-faults/1,cpu-clock/99Hz,cpu/retired,period=5/,amdgpu:amdgpu_bo_*/2",
    ]
