"""usage: graph_job.py finished|running   Destroy a graph while HIP's completion handlers lag.

With `running`, the job does not wait for the graph's launches before it destroys the graph.
"""

import ctypes
import os
import sys
import time
from ctypes import byref, c_size_t, c_void_p

from hip_calls import Hip

LAG_SECONDS = 1
hsa = ctypes.CDLL("libhsa-runtime64.so.1")
hip = Hip(ctypes.CDLL("libamdhip64.so"))
call, make = hip.call, hip.make

memory = make("hipMalloc", c_size_t(4096))
module = make("hipModuleLoad", os.environb[b"ROCM_RIG_CODE_OBJECT"])
function = make("hipModuleGetFunction", module, b"rig_scale")
stream = make("hipStreamCreate")
arguments = (c_void_p * 1)(ctypes.addressof(memory))

graph = c_void_p()
call("hipStreamBeginCapture", stream, 0)
for _ in range(50):
    call("hipModuleLaunchKernel", function, 16, 1, 1, 64, 1, 1, 0, stream, arguments, None)
call("hipStreamEndCapture", stream, byref(graph))
executable = make("hipGraphInstantiate", graph, None, None, c_size_t(0))

# The runtime calls this on the thread that runs all handlers.
assert hsa.hsa_amd_async_function(ctypes.CDLL(None).sleep, c_void_p(LAG_SECONDS)) == 0
time.sleep(0.1)
# The runtime calls the oldest handler, and then the rest newest first. This query adds the oldest,
# so the handler of the graph's first launch comes last, when the others have freed the graph.
call("hipModuleLaunchKernel", function, 16, 1, 1, 64, 1, 1, 0, stream, arguments, None)
hip.library.hipStreamQuery(stream)
for _ in range(8):
    call("hipGraphLaunch", executable, stream)
if sys.argv[1] == "finished":
    call("hipStreamSynchronize", stream)
call("hipGraphDestroy", graph)
call("hipGraphExecDestroy", executable)
call("hipStreamSynchronize", stream)
time.sleep(LAG_SECONDS + 0.2)
print("done")
