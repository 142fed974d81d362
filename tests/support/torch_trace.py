"""Constructed PyTorch profiler traces, in the shape of the real ones."""

import json

from tracer.logs.torch_trace import TorchTrace

BASE_NS = 1_767_225_600 * 10**9
PID = 4242


def event(category, name, start_us, length_us, pid=PID, tid=None, **arguments):
    who = {"pid": pid, "tid": pid if tid is None else tid}
    times = {"ts": start_us, "dur": length_us}
    return {"ph": "X", "cat": category, "name": name, **who, **times, "args": arguments}


def step(number, start_us, length_us, pid=PID):
    """One step, which launches one kernel."""
    launch = {"correlation": number + 1, "grid": [4, 1, 1], "block": [64, 1, 1]}
    return [
        event("user_annotation", f"ProfilerStep#{number}", start_us, length_us, pid),
        event("cpu_op", "aten::add", start_us + 1, 8, pid),
        event("cuda_runtime", "hipLaunchKernel", start_us + 2, 5, pid, **launch),
        event("kernel", "add", start_us + 10, length_us - 20, 0, 7, correlation=number + 1),
    ]


def document(events, pid=PID, base_ns=BASE_NS, **facts):
    """As in PyTorch 2.4, the base time comes last."""
    named = {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": "python3"}}
    whole = {"schemaVersion": 1, **facts, "traceEvents": [*events, named]}
    if base_ns is not None:
        whole["baseTimeNanoseconds"] = base_ns
    return json.dumps(whole, indent=1).encode()


def parse(data, piece_bytes=1 << 16):
    """Return the reader and all its batches."""
    reader = TorchTrace("torch.json")
    for start in range(0, len(data), piece_bytes):
        reader.feed(data[start : start + piece_bytes])
    return reader, list(reader.finish())
