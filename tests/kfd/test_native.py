"""The C decoder and pairer against the Python reference, and the C under the sanitizers."""

from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import ROOT, TESTS, need, sanitizers
from support.logs import parse
from tracer import Batch, End, InputError
from tracer import records as r
from tracer.kfd import native
from tracer.kfd.pairing import Pairers


@pytest.fixture(autouse=True, scope="module")
def built():
    need(native.MODULE, "the C part is not built")


# Few values, so that starts meet their ends; and those at each type's edge.
FIELDS = {
    "t": st.integers(0, 20) | st.sampled_from([601 * 10**9, 2**63 - 1, 2**63, 10**19]),
    "p": st.sampled_from([7, 7, 7, 8, 0, 2**31 - 1, 2**31]),
    "a": st.sampled_from([1, 1, 1, 2, 2**52 - 1, 2**52, 2**64]),
    "g": st.sampled_from([10, 10, 10, 11, 0, 2**32 - 1, 2**32]),
    "n": st.sampled_from([0, 0, 1, 1, *range(12), 2**15 - 1, 2**15]),
    "e": st.sampled_from(["", " 0", " -12", " -2147483647", " -2147483648", " -", " "]),
    "f": st.sampled_from(["", " ", " 0", " \0", " R", " X", " 00"]),
}
FORMATS = [
    "5 {t} -{p} @{a:x}(2) 0->{g:x} ffffffff:{g:x} {n}",
    "6 {t} -{p} @{a:x}(2) 0->{g:x} {n}{e}",
    "5 {t} -{p} @1({a:x}) {g:x}->0 0:0 1",
    "6 {t} -{p} @1({a:x}) {g:x}->0 1{e}",
    "7 {t} -{p} @{a:x}({g:x}) W",
    "8 {t} -{p} @{a:x}({g:x}) M",
    "9 {t} -{p} {g:x} {n}",
    "a {t} -{p} {g:x}{f}",
    "b {t} -{p} @{a:x}({a:x}) {g:x} {n}",
    "node7: 9 {t} -{p} {g:x} {n}",
    "5 6 9 {t} -{p} {g:x} {n}",
    "// 9 {t} -{p} {g:x} {n}",
    "\x1b[2m# 9 {t} -{p} {g:x} {n}",
    "c 1 9 {t} -{p} {g:x} {n}",
    "# 9 {t} -{p} {g:x} {n}",
    "d {p:x} name",
    "e {t} -{p} {n}",
]
lines = st.builds(
    lambda f, v: f.format(**v), st.sampled_from(FORMATS), st.fixed_dictionaries(FIELDS)
)
logs = st.lists(lines, min_size=5, max_size=40).map(lambda found: "\n".join(found).encode() + b"\n")
losses = st.builds(
    r.Lost,
    time_ns=st.none(),
    where=st.just("driver"),
    gpu_id=st.sampled_from([None, 10, 11]),
    kinds=st.sampled_from(
        [None, (), ("fault_end",), ("migrate_start", "queue_evict"), ("sample",)]
    ),
)
exits = st.builds(
    r.ProcessExit, time_ns=st.none() | st.integers(-5, 20), pid=st.sampled_from([7, 8])
)


def both(function):
    with_c = function()
    with mock.patch.object(native, "MODULE", None):
        assert function() == with_c
    return with_c


def outcome(chunks):
    try:
        return parse(*chunks, spans=True)[0]
    except InputError as error:
        return str(error)


@settings(max_examples=150)
@given(logs, st.data())
def test_equal_on_valid_split_and_damaged_input(log, data):
    position = st.integers(0, len(log))
    damage = st.binary(max_size=2) | st.sampled_from([b" ", b"-", b"9", b"f", b"\n", b"\t"])
    for at, new in data.draw(st.lists(st.tuples(position, damage), max_size=4)):
        log = log[:at] + new + log[at + 1 :]
    cuts = [0, *sorted(data.draw(st.lists(position, max_size=5))), len(log)]
    chunks = [log[start:end] for start, end in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
    assert both(lambda: outcome(chunks)) == both(lambda: outcome([log]))


@given(st.lists(logs | losses | exits, max_size=6))
def test_equal_across_losses_and_exits(parts):
    found = [parse(b"9 1 -7 a 1\n" + p)[0] if isinstance(p, bytes) else [p] for p in parts]

    def paired():
        pairers = Pairers()
        batches = [Batch(record for part in found for record in part), Batch(end=End(time_ns=9))]
        return [record for batch in batches for out in pairers.feed(batch) for record in out]

    assert len(both(paired)) >= len(parts)


def test_columns_that_do_not_fit_are_refused_and_not_read():
    pairer = native.MODULE.Pairer(bytes(range(6)), bytes([6, 7, 8]), bytes([9]))
    short = (bytes(16), bytes(4), bytes(8), bytes(4))
    for order, evictions in (b"\4", None), (b"\4\4", short), (b"\x09", None):
        with pytest.raises(ValueError, match=r"does not match|differ in length"):
            pairer.feed(order, (None, None, None, None, evictions, None), b"")


@pytest.mark.parametrize("names", ["address,undefined", "thread"])
def test_under_the_sanitizers(names, tmp_path):
    output = sanitizers.run(TESTS / "kfd/exercise.c", names, tmp_path, f"-I{ROOT}/tracer/kfd/c")
    assert output == "decoded and paired\npumped a pipe\npumped a queue\n"
