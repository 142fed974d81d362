"""Many small frames are read in bulk, which must give what reading them one by one does."""

import msgpack
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from support import TESTS, history, need, recordings, sanitizers
from support.logs import parse
from support.samples import every_kind
from tracer import Batch, End
from tracer import records as r
from tracer.recording import bodies, compression, frames, runs, tables
from tracer.recording.encoder import Encoder
from tracer.records.kfd import SPANS
from tracer.records.schema import KINDS

HEADER = recordings.header(trace_id="t", gpus=())
SAMPLES = list(every_kind([kind for kind in KINDS if kind not in SPANS]))


@pytest.fixture(scope="module")
def join():
    need(runs.NATIVE, "the C part is not built")
    return runs.NATIVE.join


def encoded(groups, *, compress=False):
    """A header's frame, a frame for each group of records, and an end."""
    encoder = Encoder(compress)
    batches = [Batch(group, header=HEADER) for group in groups]
    batches.append(Batch(header=HEADER, end=End(time_ns=99)))
    return [frame for batch in batches for frame in encoder.encode(batch)]


def packed_bodies(groups):
    return [frame[frames.PREFIX_BYTES :] for frame in encoded(groups)[1:-1]]


def records_of(*packed):
    """The bodies' records as text, since NaN equals nothing. None if any body is malformed."""
    try:
        return [repr(record) for body in packed for record in tables.unpack(bodies.decode(body))]
    except tables.Malformed:
        return None


def reading(time_ns):
    return r.HostActivity(time_ns=time_ns, interval_ns=1, vmstat={"pswpout": time_ns})


@st.composite
def groups_of_few_kinds(draw):
    chosen = draw(st.lists(st.sampled_from(SAMPLES), min_size=1, max_size=4))
    group = st.lists(st.sampled_from(chosen), min_size=1, max_size=5)
    return draw(st.lists(group, min_size=2, max_size=6))


@settings(max_examples=150)
@given(groups_of_few_kinds(), st.data())
def test_the_c_part_joins_to_the_same_records_or_the_same_refusal(join, groups, data):
    packed = list(map(bytearray, packed_bodies(groups)))
    for _ in range(data.draw(st.integers(0, 2))):
        body = data.draw(st.sampled_from(packed))
        body[data.draw(st.integers(0, len(body) - 1))] = data.draw(st.integers(0, 255))
    packed = tuple(map(bytes, packed))
    for start in range(len(packed)):
        count, joined = join(packed, start) or (1, packed[start])
        assert records_of(joined) == records_of(*packed[start : start + count])


@given(groups_of_few_kinds(), st.booleans())
def test_a_recording_reads_the_same_with_and_without_the_c_part(join, groups, compress):
    data = b"".join(encoded(groups, compress=compress))
    expected = repr([record for group in groups for record in group])
    assert repr(parse(data)[0]) == expected
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runs, "NATIVE", None)
        assert repr(parse(data)[0]) == expected


@pytest.mark.parametrize("record", SAMPLES[::2], ids=lambda record: record.kind)
def test_the_c_part_takes_what_the_encoder_writes(join, record):
    """If the two drifted apart, every answer would still be right, and only slow."""
    count, joined = join(tuple(packed_bodies([[record], [record] * 2])), 0)
    assert (count, records_of(joined)) == (2, [repr(record)] * 3)


@pytest.mark.parametrize(
    "change", [{"position": 3}, {"position": 1}, {"trace": "other"}, {"repeated": True}], ids=str
)
def test_the_c_part_stops_at_a_body_that_does_not_carry_on(join, change):
    *first, last = packed_bodies([[reading(number)] for number in range(3)])
    assert join((*first, last), 0)[0] == 3
    assert join((*first, bodies.encode(bodies.decode(last) | change)), 0)[0] == 2


@pytest.mark.parametrize("value", [{1: 2}, {"pswpout": "many"}], ids=["undecodable", "wrong type"])
@pytest.mark.parametrize("has_c", [True, False])
def test_a_malformed_frame_in_a_run_costs_only_itself(value, has_c, monkeypatch):
    if not has_c:
        monkeypatch.setattr(runs, "NATIVE", None)
    made = encoded([[reading(number)] for number in range(5)])
    body = msgpack.unpackb(made[3])[3]
    body["tables"][0]["columns"]["vmstat"]["values"] = [value]
    made[3] = frames.wrap(bodies.encode(body))
    (*before, lost, third, fourth), parser = parse(b"".join(made))
    assert [*before, third, fourth] == [reading(number) for number in (0, 1, 3, 4)]
    assert (type(lost), lost.count, parser.complete) == (r.Lost, 1, False)


def test_shuffled_columns_are_left_to_python(join):
    groups = [[reading(100 * group + n) for n in range(70)] for group in range(3)]
    made = encoded(groups, compress=True)
    plain = [zstandard.decompress(frame)[frames.PREFIX_BYTES :] for frame in made[1:-1]]
    assert join(tuple(plain), 0) is None
    assert parse(b"".join(made))[0] == [record for group in groups for record in group]


def test_a_long_run_gives_every_record_in_its_place(tmp_path):
    made = list(history.batches("node1", 1, each_second=True))
    (path,) = history.write_unpacked(tmp_path / "flight", made).iterdir()
    records, parser = parse(path.read_bytes())
    assert records == [record for batch in made for record in batch]
    assert parser.complete


def test_members_of_every_size_and_make_follow_each_other():
    """Only a small member that states its size takes the quick way."""
    small, large = b"small", bytes(range(256)) * 4096
    without_size = zstandard.ZstdCompressor(write_content_size=False).compress(small)
    members = [*map(compression.compress, [small, b"", large, small]), without_size] * 2
    inflater = compression.Inflater("input", compression.ZSTD)
    plain = b"".join([*inflater.feed(b"".join(members)), *inflater.finish()])
    assert plain == (small + large + small + small) * 2
    assert not inflater.is_cut


def test_small_members_come_out_in_bounded_parts():
    inflater = compression.Inflater("input", compression.ZSTD)
    sizes = list(map(len, inflater.feed(compression.compress(bytes(60_000)) * 500)))
    assert sum(sizes) == 500 * 60_000
    assert max(sizes) < 3 << 20


def test_the_c_part_under_the_sanitizers(tmp_path):
    evict = r.QueueEvict(time_ns=1, pid=7, gpu_id=10, trigger="svm")
    data = b"".join(encoded([[reading(1)], [evict, reading(2)]])[1:-1])
    source = TESTS / "recording/exercise.c"
    output = sanitizers.run(source, "address,undefined", tmp_path, input=data)
    assert output == f"{len(data)} bytes\n"
