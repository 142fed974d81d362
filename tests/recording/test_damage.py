"""Cut, flipped and crafted recordings."""

import gzip
import itertools
import resource

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import cli, recordings
from support.logs import parse
from support.samples import every_kind
from tracer import Batch, End, InputError
from tracer import records as r
from tracer.export import jsonl
from tracer.recording import frames
from tracer.recording.compression import ZSTD, _zstd, compress
from tracer.recording.encoder import Encoder
from tracer.recording.parser import Parser

GROUPS = [
    [r.QueueEvict(time_ns=10 * group + n, pid=7, gpu_id=10, trigger="svm") for n in range(group)]
    for group in (1, 2, 3)
]
HOLDS = [[], *GROUPS, []]  # frame by frame
ALL = [record for group in GROUPS for record in group]


def small(compressed):
    encoder, header = Encoder(compressed), recordings.header(trace_id="t", gpus=())
    batches = [Batch(group, header=header) for group in GROUPS]
    batches.append(Batch(header=header, end=End(time_ns=99)))
    made = [frame for batch in batches for frame in encoder.encode(batch)]
    return b"".join(made), list(itertools.accumulate(map(len, made)))


@pytest.mark.parametrize("compressed", [False, True])
def test_every_truncation_keeps_the_whole_frames_and_is_reported(compressed):
    data, ends = small(compressed)
    for size in range(1, len(data)):
        if size < ends[0]:
            with pytest.raises(InputError, match="cut off"):
                parse(data[:size])
            continue
        records, parser = parse(data[:size])
        assert records == [
            x for end, held in zip(ends, HOLDS, strict=True) if end <= size for x in held
        ]
        assert not parser.complete
        assert ["cut short" in problem for problem in parser.problems] == [True]


@pytest.mark.parametrize("compressed", [False, True])
def test_every_flipped_bit_costs_only_its_frame_and_is_reported(compressed):
    data, ends = small(compressed)
    plain, _ = small(False)
    for position, bit in itertools.product(range(len(data)), range(8)):
        flipped = bytearray(data)
        flipped[position] ^= 1 << bit
        records, parser = parse(bytes(flipped))
        kept = [record for record in records if not isinstance(record, r.Lost)]
        frame = sum(end <= position for end in ends)
        if parser.complete:  # a few of zstd's bits mean nothing: they decompress to the same
            assert compressed, (position, bit)
            assert _zstd().decompress(flipped) == plain
            continue
        assert parser.problems
        assert kept in (ALL, [record for record in ALL if record not in HOLDS[frame]])
        counted = sum(lost.count or 0 for lost in records if isinstance(lost, r.Lost))
        assert len(kept) + counted == len(ALL), (position, bit)


@pytest.mark.parametrize("compressed", [False, True])
def test_damage_reads_the_same_however_the_bytes_are_split(compressed):
    data, ends = small(compressed)
    data = data[: ends[1] + 40] + bytes(50) + data[ends[1] + 90 :]
    records, parser = parse(data)
    assert records == [*GROUPS[0], r.Lost(time_ns=10, where="file", count=2), *GROUPS[2]]
    assert parser.problems[0].startswith("input is damaged in 1 place, which cost 2 records")
    assert parse(*(data[n : n + 1] for n in range(len(data))))[0] == records


ODD = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.text(max_size=3)
    | st.binary(max_size=9),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=3,
)


def places(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, dict | list):
            yield from places(item)


@settings(max_examples=60)
@given(st.data())
def test_a_crafted_frame_with_a_good_checksum_gives_records_or_a_message(data):
    kinds = r.Sample, r.Lost, r.Process, r.Counter, r.QueueEvict
    batch = Batch(every_kind(kinds), header=recordings.header(trace_id="t"), end=End(time_ns=1))
    bodies = [msgpack.unpackb(frame)[3] for frame in Encoder().encode(batch)]
    spots = list(places(bodies))
    for _ in range(3):
        container, key = spots[data.draw(st.integers(0, len(spots) - 1))]
        container[key] = data.draw(ODD)
    try:
        records, parser = parse(*(frames.wrap(msgpack.packb(body)) for body in bodies), spans=True)
    except InputError:
        return
    assert jsonl.encode(Batch(records), merged=True).count("\n") == len(records)
    assert parser.complete or parser.problems


def _false_starts():
    prefix = frames.MAGIC + (3 << 20).to_bytes(4, "big") + b"\xce" + bytes(4)
    return prefix * 400_000


def _gzip_of_zeros():
    return gzip.compress(bytes(8 << 20), 1) * 256


HOSTILE = {
    "a frame that claims 4 GB": (
        lambda: frames.MAGIC + b"\xff" * 4 + b"\xce" + bytes(99),
        "damaged",
    ),
    "many false starts": (_false_starts, "too damaged"),
    "many false zstd starts": (lambda: (ZSTD + b"\0\x58\xf8\xff\x0fx") * 900_000, "damaged"),
    "zstd starts inside zstd": (lambda: (ZSTD + b"\0\x58\xf8\xff\x0f") * 900_000, "many times"),
    "2 GB of zeros in gzip": (_gzip_of_zeros, "no driver line in 64 MiB"),
    "a huge frame in zstd": (lambda: compress(frames.MAGIC + bytes(8 << 20)) * 16, "damaged"),
    "deep nesting": (lambda: frames.wrap(b"\x91" * 100_000 + b"\0"), "damaged"),
    "millions of maps": (lambda: frames.wrap(b"\xdd\0\x3d\x09\0" + b"\x80" * 4_000_000), "damaged"),
    "an array that claims 4 G items": (lambda: frames.wrap(b"\xdd" + b"\xff" * 4), "damaged"),
    "gzip three times": (lambda: gzip.compress(gzip.compress(gzip.compress(b"4 1"))), "many times"),
    "one endless line": (lambda: gzip.compress(b"7" * (70 << 20), 1), "no driver line in 64 MiB"),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_past_the_limits_comes_a_clear_refusal_under_a_cap_on_memory_and_cpu(name, tmp_path):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (300 << 20, 300 << 20))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    make, message = HOSTILE[name]
    (tmp_path / "input").write_bytes(make())
    done = cli("tail", "--from", tmp_path / "input", status=1, preexec_fn=cap)
    (line,) = [line for line in done.stderr.splitlines() if "C part" not in line]
    assert message in line
    assert done.stdout == ""


@pytest.mark.parametrize("compressed", [False, True])
def test_the_frames_before_a_refusal_are_given_out(compressed, monkeypatch):
    monkeypatch.setattr(frames, "_FREE_WASTE_BYTES", 0)
    monkeypatch.setattr(frames, "_WASTE_PER_BYTE", 0)
    data, _ = small(compressed)
    last_frame_damaged = data[:-1] + bytes([data[-1] ^ 1])
    records = []
    with pytest.raises(InputError, match="too damaged"):
        for batch in Parser("input").feed(last_frame_damaged):
            records += batch
    assert records == ALL


def test_damage_is_a_warning_unless_strict(tmp_path):
    (path := tmp_path / "cut.msgpack").write_bytes(small(False)[0][:-5])
    for command in ["export", path, "--format", "jsonl"], ["tail", "--from", path]:
        assert "cut short" in cli(*command).stderr
        assert "cut short" in cli(*command, "--strict", status=1).stderr
