"""Constructed recordings."""

import os

from tracer import Batch, End, Gpu, Header
from tracer.recording.encoder import Encoder

GPU0, GPU1 = 53912, 10006


def header(**fields):
    gpus = tuple(
        Gpu(gpu_id=gpu_id, node=node, architecture="gfx90a", has_svm=True)
        for node, gpu_id in enumerate([GPU0, GPU1], 1)
    )
    defaults = {
        "trace_id": os.urandom(8).hex(),
        "host": "node1",
        "page_size": 4096,
        "start_ns": 0,
        "start_unix_ns": 1_800_000_000 * 10**9,
        "target": "all",
        "gpus": gpus,
    }
    return Header(**defaults | fields)


_header = header


def write_batches(path, batches):
    encoder = Encoder(compress=str(path).endswith(".zst"))
    with open(path, "wb") as file:
        for batch in batches:
            file.writelines(encoder.encode(batch))
    return path


def write(path, records, header=None, end_ns=None):
    """One whole trace. By default it ends with its last record."""
    records, header = list(records), header or _header()
    if end_ns is None:
        end_ns = max((record.time_ns or 0 for record in records), default=0)
    return write_batches(path, [Batch(records, header=header, end=End(time_ns=end_ns))])
