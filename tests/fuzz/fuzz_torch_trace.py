"""The reader of PyTorch's traces. Any bytes give records that can be stored, or an InputError."""

from support.torch_trace import document, event, parse, step
from tracer import InputError
from tracer.logs.torch_trace import recognises
from tracer.recording.encoder import Encoder


def check(data: bytes) -> None:
    recognises(data)
    try:
        reader, batches = parse(data, piece_bytes=1 + len(data) % 97)
    except InputError:
        return
    assert reader.complete or reader.problems
    assert batches[-1].end
    encoder = Encoder(compress=False)
    for batch in batches:
        assert b"".join(encoder.encode(batch)) or not batch
        for record in batch:
            assert batch.header.start_ns <= record.time_ns <= batches[-1].end.time_ns


def seeds() -> list[bytes]:
    copy = event("gpu_memcpy", "Memcpy HtoD", 5.125, 1.5, 0, 0, correlation=1, bytes=64, stream=3)
    return [
        document([*step(0, 1000, 100), copy], host_name="a", distributedInfo={"rank": 1}),
        document(step(1, 1.7e15, 100), base_ns=None).replace(b"100", b"nan"),
    ]
