"""usage: ranges_job.py STEP...   HIP and ROCTX through ctypes. Each function is a step."""

import ctypes
import os
import signal
import sys
import threading
import time
from ctypes import byref, c_long, c_size_t, c_uint64, c_void_p

hip = ctypes.CDLL("libamdhip64.so")
roctx = other = None


def load_roctx():
    global roctx
    roctx = ctypes.CDLL("libroctx64.so.4")
    roctx.roctxRangeStartA.restype = c_uint64


def load_other():
    global other
    other = ctypes.CDLL(os.environ["OTHER_TRACER"])


def remove_hip():
    os.remove(os.environ["COPY_OF_HIP"])


def start():
    assert hip.hipFree(None) == 0


def settle():
    """Wait until the shim's thread has had its turn, however busy the machine is."""
    print("paused", os.getpid(), flush=True)
    input()


def other_on():
    other.trace(c_void_p(hip._handle), c_void_p(roctx._handle), 1)


def other_off():
    other.trace(c_void_p(hip._handle), c_void_p(roctx._handle), 0)


def other_counts():
    print(*(c_long.in_dll(other, name).value for name in ("entries", "exits", "range_events")))


def work():
    """One range around three HIP calls."""
    memory = c_void_p()
    roctx.roctxRangePushA(b"work")
    assert hip.hipMalloc(byref(memory), c_size_t(4096)) == 0
    assert hip.hipDeviceSynchronize() == 0
    assert hip.hipFree(memory) == 0
    roctx.roctxRangePop()


def every_kind():
    roctx.roctxRangePop()  # one too many
    roctx.roctxRangePushA(b"outer")
    roctx.roctxMarkA(b"instant \x1b\xff")
    started = roctx.roctxRangeStartA(b"across threads")
    roctx.roctxRangePushA(b"x" * 5000)
    time.sleep(0.01)
    roctx.roctxRangePop()
    roctx.roctxRangePop()
    stopper = threading.Thread(target=roctx.roctxRangeStop, args=[c_uint64(started)])
    stopper.start()
    stopper.join()
    roctx.roctxMarkA(None)


def flood():
    for number in range(100_000):
        roctx.roctxRangePushA(b"step %d" % number)
        roctx.roctxRangePop()


def die_in_a_range():
    roctx.roctxRangePushA(b"fatal")
    os.kill(os.getpid(), signal.SIGKILL)


for step in sys.argv[1:]:
    globals()[step]()
