"""A job for the real PyTorch: five profiled steps, of which the fourth sleeps.

It writes the profiler's trace to the path that it is given, and prints the slow step's start on
the boot clock, which is the clock of a recording.
"""

import sys
import time

import torch

SLOW_STEP = 3

model = torch.nn.Linear(16, 16)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
schedule = torch.profiler.schedule(wait=0, warmup=1, active=5, repeat=1)
with torch.profiler.profile(
    schedule=schedule,
    record_shapes=True,
    with_stack=True,
    on_trace_ready=lambda profiler: profiler.export_chrome_trace(sys.argv[1]),
) as profiler:
    for step in range(6):
        model(torch.ones(4, 16)).sum().backward()
        optimizer.step()
        if step == SLOW_STEP:
            with torch.profiler.record_function("wait for data"):
                print(time.clock_gettime_ns(time.CLOCK_BOOTTIME))
                time.sleep(1)
        profiler.step()
