"""What `tracer.mark` costs the job, with a tracer and without one."""

import sys

import tracer
from benchmarks.harness import KFD_TRACER, measure

# It prints the microseconds that a mark adds to an empty loop, over the whole run. The pauses give
# the tracer time to read, so that every mark that is timed is also delivered.
JOB = """
import sys, time, tracer
with tracer.mark("first"):
    pass
bursts, length, added = int(sys.argv[1]), 2000, 0
for burst in range(bursts):
    start = time.perf_counter()
    for number in range(length):
        pass
    middle = time.perf_counter()
    for number in range(length):
        with tracer.mark("step", number=number):
            pass
    added += (time.perf_counter() - middle) - (middle - start)
    time.sleep(0.05)
print(added / (bursts * length) * 1e6)
"""


def run(bench):
    bursts = 2 if bench.quick else 50
    job = [sys.executable, "-c", JOB, bursts]

    def traced():
        command = [KFD_TRACER, "record", "-q", "--force", "-o", "marks.msgpack", "--", *job]
        cost = float(measure(command).stdout)
        with tracer.read("marks.msgpack") as recording:
            recorded = sum(batch.count(tracer.records.Mark) for batch in recording.batches())
        assert recorded == bursts * 2000 + 1, recorded
        return cost

    without, with_tracer = bench.alternate(lambda: float(measure(job).stdout), traced)
    bench.limit("A mark, with no tracer", without, "µs", at_most=1)
    bench.limit("A mark, with a tracer", with_tracer, "µs", at_most=10)
