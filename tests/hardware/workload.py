"""A second of managed-memory traffic and evictions, through the HIP runtime and no compiler.

    python workload.py LIBAMDHIP64 RESULT.json

It ends by reading the driver's counters for itself, so that they owe nothing to the tracer.
"""

import ctypes
import json
import mmap
import os
import sys
import time
from pathlib import Path

KFD_PROC = "/sys/class/kfd/kfd/proc"
SIZE, ROUNDS = 16 << 20, 4
ATTACH_GLOBAL, HOST_TO_DEVICE = 1, 1
BYTES = ctypes.c_size_t(SIZE)


class HipError(Exception):
    pass


class Hip:
    def __init__(self, path):
        self.library = ctypes.CDLL(path)

    def __call__(self, name, *arguments):
        if status := getattr(self.library, name)(*arguments):
            raise HipError(f"{name} gave error {status}")


def bounce(hip):
    """Move one buffer to the GPU by prefetching and by touching it, and back by touching it."""
    buffer = ctypes.c_void_p()
    hip("hipMallocManaged", ctypes.byref(buffer), BYTES, ATTACH_GLOBAL)
    for turn in range(ROUNDS):
        ctypes.memset(buffer, 0xFF, SIZE)
        if turn % 2:
            hip("hipMemPrefetchAsync", buffer, BYTES, 0, None)
        hip("hipMemset", buffer, turn, BYTES)
        hip("hipDeviceSynchronize")
        if ctypes.string_at(buffer, SIZE) != bytes([turn]) * SIZE:
            raise HipError("managed memory did not hold what the GPU wrote")
        time.sleep(0.02)


def evict(hip):
    """Take away the pages under memory that the GPU has registered. Only our queues stop."""
    pages = mmap.mmap(-1, SIZE, flags=mmap.MAP_PRIVATE)
    host = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(pages)))
    device = ctypes.c_void_p()
    ctypes.memset(host, 1, SIZE)
    hip("hipMalloc", ctypes.byref(device), BYTES)
    hip("hipHostRegister", host, BYTES, 0)
    for _ in range(ROUNDS):
        pages.madvise(mmap.MADV_DONTNEED)
        time.sleep(0.05)
        hip("hipMemcpy", device, host, BYTES, HOST_TO_DEVICE)
    hip("hipHostUnregister", host)


def gpu_processes():
    return set(os.listdir(KFD_PROC)) if os.path.isdir(KFD_PROC) else set()


def own_counters(others):
    """In a container the folder has the host's pid, and is known only by being new."""
    now = gpu_processes()
    names = {str(os.getpid())} & now or now - others
    if len(names) != 1:
        return None
    folder = Path(KFD_PROC, *names)

    def values(pattern):
        return [int(path.read_text()) for path in folder.glob(pattern)]

    counters = {name: values(f"counters_*/{name}") for name in ("faults", "page_in", "page_out")}
    totals = {name: sum(found) if found else None for name, found in counters.items()}
    return totals | {"evicted_ms": max(values("stats_*/evicted_ms"), default=None)}


def main(library, result):
    others, hip, steps = gpu_processes(), Hip(library), {}
    version = ctypes.c_int()
    hip("hipRuntimeGetVersion", ctypes.byref(version))
    for step in bounce, evict:
        try:
            step(hip)
            steps[step.__name__] = "ran"
        except HipError as error:
            steps[step.__name__] = str(error)
    time.sleep(0.5)  # for the driver's last restore
    found = {"hip": version.value, "steps": steps, "counters": own_counters(others)}
    found["time_ns"] = time.clock_gettime_ns(time.CLOCK_BOOTTIME)
    Path(result).write_text(json.dumps(found))
    time.sleep(0.1)  # what the exit causes must come well after that time


if __name__ == "__main__":
    main(*sys.argv[1:])
