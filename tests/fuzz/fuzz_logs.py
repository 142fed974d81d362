"""Any bytes as a kernel log, a job's stderr or an SVM profile, alone and beside a recording.

The records are the same however the bytes are split, a report can always be made of them, and no
count that a live view has shown ever falls.
"""

import json
from collections import Counter

from support import kernel_logs as k
from tracer import InputError
from tracer.analysis import analyse
from tracer.export import jsonl
from tracer.kfd.pairing import Pairers
from tracer.logs.incidents import Incidents
from tracer.logs.text_input import TextInput

OTHERS = """\
Memory access fault by GPU node-2 (Agent handle: 0x1) on address (nil). Reason: Page not present.
2027-01-15 08:00:00,123 HW Exception by GPU node-2 (Agent handle: 0x1) reason :GPU Hang
Queue 0x7d80 aborting with error : HSA_STATUS_ERROR_EXCEPTION: code: 0x1016
Kernel Name: gemm
[ 1.000000] Linux version 6.12.9 (a@b)
[ 1.000000] Command line: root=/dev/vda amdgpu.mes=1
[ 2.000000] INFO: task python:7 blocked for more than 120 seconds.
[ 2.000000]  amdgpu_bo_create+0x42/0x210 [amdgpu]
[ 3.000000] Out of memory: Killed process 7 (python) total-vm:1kB
[ 4.000000] amdgpu 0000:0a:00.0: amdgpu: 1 uncorrectable hardware errors detected in umc block
[ 5.000000] amdgpu: VM fault (0x0c, vmid 8, pasid 1) at page 9, read from 'TC4' (0x1) (72)
[ 6.000000] workqueue: svm_range_restore_work [amdgpu] hogged CPU for >10000us 4 times
-- Reboot --
"""
PROFILE = """\
ROCr HMM event: 10 PAGE_FAULT_START Write GPU0(0x56) 139892937302016
ROCr HMM event: 11 MIGRATE_START PAGEFAULT_GPU CPU->GPU0(0x56) [0x7f3b5cc00000, 0x7f3b5cdfffff]
ROCr HMM event: 30 QUEUE_EVICTION USERPTR GPU0(0x56)
ROCr HMM event: 40 QUEUE_RESTORE GPU0(0x56)
ROCr HMM event: 70 UNMAP_FROM_GPU MMU_NOTIFY GPU0(0x56) [0x7f3b5cc00000, 0x7f3b5cdfffff]
"""
RECORDING = k.live_header(start_ns=k.BOOTED_AT * k.S)


def seeds():
    story = k.crash() + k.ring_timeout(90)
    spellings = "dmesg -H", "dmesg -T", "dmesg iso -x", "journal -r", "journal json", "kern.log"
    texts = [k.SPELLINGS[name](story) for name in (*spellings, "/dev/kmsg", "journal short-unix")]
    return [text.encode() for text in (*texts, k.without_prefixes(story), OTHERS, PROFILE)]


def read(chunks, beside):
    text = TextInput("input", beside=beside)
    try:
        return [batch for chunk in chunks for batch in text.feed(chunk)] + list(text.finish())
    except InputError:
        return []


def records_of(batches):
    return Counter(repr(record) for batch in batches for record in batch)


def check(data):
    beside = [RECORDING] if len(data) % 2 else []
    batches = read([data], beside)
    if data.isascii():
        halves = data[: len(data) // 2], data[len(data) // 2 :]
        assert records_of(read(halves, beside)) == records_of(batches)
    incidents, shown = Incidents(), Counter()
    for batch in batches:
        assert jsonl.encode(batch, merged=True).count("\n") == len(batch)
        if batch.header.start_ns is not None and batch.header is batches[0].header:
            for piece in batch.pieces(3):
                incidents.add(piece)
                counts = Counter(incidents.counts())
                assert counts >= shown
                shown = counts
    pairers = Pairers()
    report = analyse(paired for batch in batches for paired in pairers.feed(batch))
    json.dumps(report.to_dict(), ensure_ascii=False).encode()
    assert all(incident.count >= 1 for incident in report.incidents)
