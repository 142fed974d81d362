"""Grouping a file's bodies into runs, each of which is then read as one body.

A flight recorder writes a few records every second. Checking and converting a column costs much
the same for one record as for thousands, so neighbouring bodies are joined first.

Even decoding them is dear, since each body repeats the names and types of all its columns. So the
C part, where it is built, joins the usual ones while they are still packed, and `bodies.join` does
the rest. Property tests hold both to what the bodies give one by one.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from tracer.kfd import native
from tracer.recording import bodies
from tracer.recording.bodies import Body
from tracer.recording.tables import Malformed

NATIVE = native.load("tracer.recording._native")

_SMALL_BYTES = 64 << 10  # a larger body gains nothing from being joined
_RUN_BYTES = 1 << 20
_STEP_BYTES = 48 << 10

Decode = Callable[[bytes], Body]


class _Piece(NamedTuple):
    """A decoded body, and the packed ones that it was made of."""

    body: Body
    packed: Sequence[bytes]


class Run:
    """Neighbouring bodies of one trace, which `joined` makes into one.

    A decoded body takes ten times the room of a packed one. So each few are joined as they come,
    while the processor's cache still holds them, which halves the cost of it all.
    """

    def __init__(self) -> None:
        self.packed: list[bytes] = []
        self.size_bytes = 0
        self._steps: list[Body] = []
        self._latest: list[Body] = []
        self._step_ends_at = _STEP_BYTES

    def add(self, body: Body, packed: Sequence[bytes]) -> None:
        """Take the next body, and the packed ones that it was made of."""
        self.packed += packed
        self._latest.append(body)
        self.size_bytes += sum(map(len, packed))
        if self.size_bytes >= self._step_ends_at:
            try:
                self._steps.append(bodies.join(self._latest))
            except Malformed:  # `joined` will find that out again
                self._steps += self._latest
            self._latest = []
            self._step_ends_at = self.size_bytes + _STEP_BYTES

    def joined(self) -> Body:
        """Raises Malformed if the bodies do not fit together. Then take them `one_by_one`."""
        return bodies.join([*self._steps, *self._latest])

    def one_by_one(self) -> Iterator["Run"]:
        """Yield a run for each body."""
        for packed in self.packed:
            single = Run()
            single.add(bodies.decode(packed), [packed])
            yield single


def runs(packed_bodies: Iterable[bytes | None], decode_large: Decode) -> Iterator[Run | None]:
    """Decode bodies, and group those that may be joined. None stands for damage, in and out.

    `decode_large` decodes those that are too large to be joined.
    """
    run = Run()
    wanted = None  # the trace and position of a body that would carry on the run
    for piece in _pieces(packed_bodies, decode_large):
        if piece is None:
            if run.packed:
                yield run
                run = Run()
            yield None
            continue
        body, count = piece.body, _count_if_joinable(piece)
        carries_on = count is not None and (body.get("trace"), body["position"]) == wanted
        if run.packed and (not carries_on or run.size_bytes >= _RUN_BYTES):
            yield run
            run = Run()
        run.add(body, piece.packed)
        if count is None:
            yield run
            run = Run()
        else:
            wanted = body.get("trace"), body["position"] + count
    if run.packed:
        yield run


def _count_if_joinable(piece: _Piece) -> int | None:
    body = piece.body
    if len(piece.packed[0]) > _SMALL_BYTES or body.get("type") != "records" or body.get("repeated"):
        return None
    order = body.get("order")
    if type(order) is not bytes or type(body.get("position")) is not int:
        return None
    return len(order)


def _pieces(packed_bodies: Iterable[bytes | None], decode_large: Decode) -> Iterator[_Piece | None]:
    """Decode the bodies, of which the small ones go a step at a time through the C part."""
    step: list[bytes] = []
    step_bytes = 0
    for packed in packed_bodies:
        if packed is not None and len(packed) <= _SMALL_BYTES:
            step.append(packed)
            step_bytes += len(packed)
            if step_bytes >= _STEP_BYTES:
                yield from _join_packed(tuple(step))
                step, step_bytes = [], 0
            continue
        yield from _join_packed(tuple(step))
        step, step_bytes = [], 0
        yield None if packed is None else _decode(packed, [packed], decode_large)
    yield from _join_packed(tuple(step))


def _join_packed(step: tuple[bytes, ...]) -> Iterator[_Piece | None]:
    start = 0
    while start < len(step):
        found = NATIVE.join(step, start) if NATIVE else None
        count, joined = found or (1, step[start])
        parts = step[start : start + count]
        start += count
        piece = _decode(joined, parts)
        if piece is None and count > 1:  # the damage must cost only the body that has it
            yield from (_decode(packed, [packed]) for packed in parts)
        else:
            yield piece


def _decode(packed: bytes, parts: Sequence[bytes], decode: Decode = bodies.decode) -> _Piece | None:
    try:
        return _Piece(decode(packed), parts)
    except Malformed:
        return None
