"""As a stream to a file: a script records a stretch of its own work, then reads it back.

python record_own_process.py run.msgpack
"""

import sys

import tracer
from tracer import records, sinks, sources

path = sys.argv[1]
wanted = [sources.Kfd(), sources.Host(), sources.Counters()]
with tracer.sync.open_trace(sources=wanted, sinks=[sinks.File(path)]):
    work = bytearray(b"x") * (64 << 20)  # a training step would go here

with tracer.read(path) as recording:
    totals = {counter.name: counter.value for counter in recording.records(records.Counter)}
    print("counters:", totals)
    if recording.header.settings["kfd"]:
        print("migrated:", sum(m.size_bytes for m in recording.records(records.Migration)), "bytes")
