"""A job for the VM rig: two forked workers each stall once, and wait for the file argv[1].

The first loads the shim, as the ROCm runtime would, and the second does not.
"""

import ctypes
import os
import sys
import time


def work(name, *, loads_shim):
    with open("/proc/self/comm", "w") as comm:
        comm.write(name)
    os.open("/dev/kfd", os.O_RDWR)
    if loads_shim:
        os.environ["RANK"] = "5"
        ctypes.CDLL(os.environ["HSA_TOOLS_LIB"]).OnLoad(None, 0, 0, None)
    with open("/dev/kfd-inject", "wb", 0) as inject:
        inject.write(b"evict")
        time.sleep(0.3)
        inject.write(b"restore")
    while not os.path.exists(sys.argv[1]):
        time.sleep(0.1)


for name in "covered", "uncovered":
    if not os.fork():
        work(name, loads_shim=name == "covered")
        os._exit(0)
os.wait()
os.wait()
