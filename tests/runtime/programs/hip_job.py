"""usage: hip_job.py LIBRARY... [pause]   HIP through ctypes: kernels, a graph, copies and events.

It loads the libraries in turn, starting HSA if that is one. It prints what its own events measured.
"""

import ctypes
import json
import os
import signal
import sys
from ctypes import byref, c_size_t, c_void_p

from hip_calls import Hip

BYTES = 4 << 20
children = []
signal.signal(signal.SIGCHLD, lambda *_: children.append(1))
for path in (word for word in sys.argv[1:] if word != "pause"):
    library = ctypes.CDLL(path)
    if "libhsa" in path:
        assert library.hsa_init() == 0
    elif "libamdhip" in path:
        hip = Hip(library)
call, make = hip.call, hip.make


def between(start, stop):
    milliseconds = ctypes.c_float()
    call("hipEventSynchronize", stop)
    call("hipEventElapsedTime", byref(milliseconds), start, stop)
    return round(milliseconds.value * 1e6)


memory = make("hipMalloc", c_size_t(BYTES))
if "pause" in sys.argv:
    print("paused", os.getpid(), flush=True)
    input()
module = make("hipModuleLoad", os.environb[b"ROCM_RIG_CODE_OBJECT"])
function = make("hipModuleGetFunction", module, b"rig_scale")
stream, start, stop = make("hipStreamCreate"), make("hipEventCreate"), make("hipEventCreate")
arguments = (c_void_p * 1)(ctypes.addressof(memory))
measured = {}

rest = c_size_t(0), stream, arguments, None, start, stop, 0
call("hipExtModuleLaunchKernel", function, 1024, 1, 1, 64, 1, 1, *rest)
measured["kernel_ns"] = between(start, stop)

sent, received = os.urandom(BYTES), ctypes.create_string_buffer(BYTES)
call("hipEventRecord", start, stream)
call("hipMemcpyAsync", memory, sent, c_size_t(BYTES), 1, stream)
call("hipEventRecord", stop, stream)
measured["copy_ns"] = between(start, stop)
call("hipMemcpy", received, memory, c_size_t(BYTES), 2)
assert received.raw == sent

graph = c_void_p()
call("hipStreamBeginCapture", stream, 0)
for _ in range(3):
    call("hipModuleLaunchKernel", function, 16, 1, 1, 64, 1, 1, 0, stream, arguments, None)
call("hipStreamEndCapture", stream, byref(graph))
call("hipGraphLaunch", make("hipGraphInstantiate", graph, None, None, c_size_t(0)), stream)
call("hipStreamSynchronize", stream)
print(json.dumps(measured | {"children": len(children)}))
