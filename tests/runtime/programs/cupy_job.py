"""usage: cupy_job.py steps|graph|workers   Jobs in CuPy that check the bytes that they copy."""

import multiprocessing
import os
import sys

import cupy
import numpy as np
from cupy.cuda import nvtx

BATCH = np.arange(1 << 20, dtype=np.float32)


def steps(count=3):
    """Each step is a range with ten launches."""
    with cupy.cuda.Stream(non_blocking=True):
        for step in range(count):
            nvtx.RangePush(f"step {step}")
            data = cupy.asarray(BATCH)
            result = cupy.empty_like(data)
            for _ in range(10):
                cupy.add(data, data, out=result)
            assert (data.get() == BATCH).all()
            nvtx.RangePop()
    nvtx.Mark("finished")


def graph():
    """Launch a graph of 3,000 kernels often enough for the queue's ring to wrap."""
    data = cupy.empty(1024, "f")
    cupy.add(data, data, out=data)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        for _ in range(3000):
            cupy.add(data, data, out=data)
        captured = stream.end_capture()
        for _ in range(8):
            captured.launch(stream)
        stream.synchronize()


def work_as(rank):
    os.environ["RANK"] = str(rank)
    steps(rank + 1)


def workers():
    """Fork two workers before this process has used the GPU."""
    context = multiprocessing.get_context("fork")
    children = [context.Process(target=work_as, args=[rank]) for rank in range(2)]
    for child in children:
        child.start()
    for child in children:
        child.join()
        assert child.exitcode == 0


globals()[sys.argv[1]]()
