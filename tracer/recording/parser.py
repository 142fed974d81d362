"""Any input's bytes in, batches out: a recording or a text, compressed or not.

The first bytes of a stream say what it is. A compressed one gets an `Inflater`, whose output is
identified in the same way. Our own magic number starts a `Scanner` for frames. Anything else is
text, and goes to `tracer.logs`. Until that has recognised it, we go on looking for a magic number
further in, since it may yet prove to be a recording with a damaged start.
"""

from collections.abc import Iterable, Iterator, Sequence

from tracer.errors import InputError
from tracer.logs.text_input import TextInput
from tracer.recording import bodies
from tracer.recording.compression import BZIP2, GZIP, MAGICS, XZ, ZSTD, Inflater
from tracer.recording.frames import MAGIC, Scanner
from tracer.recording.runs import Decode, Run, runs
from tracer.recording.tables import Malformed
from tracer.recording.traces import Traces
from tracer.records.batch import Batch
from tracer.records.header import Header
from tracer.text import plural

MAX_LAYERS = 2  # of compression, as in trace.msgpack.zst.gz
# A text could begin with bzip2's three letters, so we also want its level and its block's start.
_SIGNS = (MAGIC, ZSTD, GZIP, XZ, *(BZIP2 + b"%d1AY" % level for level in range(10)))


class Parser:
    """`feed` and `finish` are iterators, so that a highly compressed input takes little memory.

    `problems` has a line for each thing that was wrong with the input, and `complete` says
    whether it was whole. Pass the same `traces` to the parsers of files that continue each other.
    A rotated log's parser is given that of the older file as `after`. `beside` are the headers of
    the recordings that are read with a text, which may give it a host and a clock.
    `decode_large` decodes a recording's large bodies.
    """

    def __init__(
        self,
        name: str,
        *,
        page_size: int = 4096,
        where: str = "file",
        headerless: bool = True,
        traces: Traces | None = None,
        after: "Parser | None" = None,
        beside: Sequence[Header] = (),
        decode_large: Decode = bodies.decode,
    ) -> None:
        self.problems: list[str] = []
        self.complete = True
        self._name = name
        self._decode_large = decode_large
        self._owns_traces = traces is None
        self._traces = Traces(where, headerless=headerless) if traces is None else traces
        self._missing_before = self._traces.missing
        self._cut_short_before = self._traces.cut_short
        self._inflaters: list[Inflater] = []
        self._scanner: Scanner | None = None
        self._opening: bytes | None = b""  # the innermost stream's first bytes, until identified
        self._seam = b""  # its last few, in which a magic number may have begun
        self._size_bytes = 0
        self._frames = 0
        self._damaged_places = 0
        self._in_damage = False
        if after:
            self._text: TextInput = after._text
            self._text.next_file(name)
        else:
            self._text = TextInput(name, page_size, beside=beside)

    @property
    def log_header(self) -> Header:
        """The header that this input's records get if it is a text."""
        return self._text.header

    @property
    def has_records(self) -> bool:
        """Whether any of the input has made sense so far."""
        return bool(self._frames) or self._text.recognised

    @property
    def has_ended(self) -> bool:
        """Whether this is a recording and every trace in it has its end frame."""
        return bool(self._frames) and not len(self._traces)

    @property
    def is_waiting(self) -> bool:
        """Whether lines of a text are held back until more come."""
        return self._text.recognised and self._text.is_waiting

    def feed(self, data: bytes) -> Iterator[Batch]:
        self._size_bytes += len(data)
        return self._through([data], 0)

    def flush(self, *, settle: bool = False) -> Iterator[Batch]:
        """Give a text's records now. With `settle`, also those that wait to know their time."""
        if not self._scanner:
            yield from self._text.flush(settle=settle)

    def _through(self, parts: Iterable[bytes | None], depth: int) -> Iterator[Batch]:
        """Pass on what has come out of `depth` inflaters. None is a gap."""
        for data in parts:
            if data is None:
                yield from self._gap()
            elif depth < len(self._inflaters):
                yield from self._through(self._inflaters[depth].feed(data), depth + 1)
            elif self._scanner:
                yield from self._take(self._scanner.feed(data))
            elif data:
                yield from self._identify(data, depth)

    def _identify(self, data: bytes, depth: int) -> Iterator[Batch]:
        magic = None
        if self._opening is not None:
            data = self._opening + data
            if any(sign.startswith(data) and sign != data for sign in _SIGNS):
                self._opening = data
                return
            self._opening = None
            if data.startswith(_SIGNS):
                magic = next(magic for magic in (MAGIC, *MAGICS) if data.startswith(magic))
        if magic is None and not self._text.recognised:
            magic, data = self._find_later_start(data, depth)
        if magic is None:
            yield from self._text.feed(data)
            return
        if magic == MAGIC:
            self._scanner = Scanner(self._name)
        elif len(self._inflaters) >= MAX_LAYERS:
            raise InputError(
                f"{self._name} is compressed many times over", remedy="decompress it first"
            )
        else:
            self._inflaters.append(Inflater(self._name, magic))
            self._opening, self._seam = b"", b""
        yield from self._through([data], depth)

    def _find_later_start(self, data: bytes, depth: int) -> tuple[bytes | None, bytes]:
        """Return a recording's magic number and the data from there on, or None and all of it."""
        around = self._seam + data
        self._seam = around[-len(MAGIC) :]
        for magic in (MAGIC,) if depth else (ZSTD, MAGIC):
            start = around.find(magic)
            if start >= 0:
                self._damage()
                return magic, around[start:]
        return None, data

    def _take(self, packed_bodies: Iterable[bytes | None]) -> Iterator[Batch]:
        for run in runs(packed_bodies, self._decode_large):
            if run is None:
                self._damage()
            else:
                yield from self._take_run(run)

    def _take_run(self, run: Run) -> Iterator[Batch]:
        try:
            body = run.joined()
            batches = self._traces.take(body, self._name)
        except Malformed:
            if len(run.packed) == 1:
                self._damage()
            else:
                for single in run.one_by_one():
                    yield from self._take_run(single)
            return
        if not self._frames and body.get("after_summary"):
            self._damaged_places = 0  # any damage so far cost only the index
        if body.get("type") != "summary":
            self._frames += 1
        self._in_damage = False
        yield from batches

    def _damage(self) -> None:
        if not self._in_damage:
            self._damaged_places += 1
            self._traces.damage()
        self._in_damage = True

    def _gap(self) -> Iterator[Batch]:
        if self._scanner:
            yield from self._take(self._scanner.finish())
        elif self._text.recognised:
            self._text.gap()
            self._in_damage = False
        self._damage()

    def finish(
        self, *, stopped: bool = False, continued: bool = False, running: bool = False
    ) -> Iterator[Batch]:
        """The input has ended or, if `stopped`, we chose to read no more of it.

        With `continued`, a text goes on in the file of the parser that comes `after` this one.
        With `running`, a recording's writer is still at work, so that it has no end yet.
        """
        if not stopped:
            for depth, inflater in enumerate(self._inflaters):
                yield from self._through(inflater.finish(), depth + 1)
        is_cut = any(inflater.is_cut for inflater in self._inflaters)
        if self._scanner:
            if not stopped:
                yield from self._take(self._scanner.finish())
            yield from self._traces.close(continued_too=self._owns_traces, running=running)
            is_cut |= self._scanner.is_cut or self._traces.cut_short > self._cut_short_before
        else:
            whole = not stopped and not is_cut
            yield from self._text.finish(whole=whole, continued=continued, complete=not is_cut)
            self.problems += self._text.problems
        if not (stopped or continued or running or self.has_records):
            raise self._refusal(is_cut)
        self._judge(is_cut and not stopped and not running)

    def _refusal(self, is_cut: bool) -> InputError:
        if not self._size_bytes:
            return InputError(
                f"{self._name} is empty, with no recording and no driver line",
                remedy="check what wrote it",
            )
        ends_in_magic = (self._opening or b"")[:1] in (MAGIC[:1], ZSTD[:1])
        if is_cut or ends_in_magic or self._scanner or self._damaged_places:
            return InputError(
                f"{self._name} is cut off or damaged before its first record",
                remedy="get another copy",
            )
        return self._text.refusal()

    def _judge(self, is_cut: bool) -> None:
        missing = self._traces.missing - self._missing_before
        if self._damaged_places:
            cost = f", which cost {plural(missing, 'record')}" if missing else ""
            self.problems.append(
                f"{self._name} is damaged in {plural(self._damaged_places, 'place')}{cost}: the "
                "rest was read, so take totals as lower bounds"
            )
        elif missing:
            self.problems.append(
                f"{self._name} comes after a gap of {plural(missing, 'record')}: look for a "
                "missing file, or take totals as lower bounds"
            )
        if is_cut:
            self.problems.append(
                f"{self._name} is cut short (its writer was killed, or it was copied too early): "
                "it was read as far as it goes"
            )
        self.complete = self._text.complete and not (self._damaged_places or missing or is_cut)
