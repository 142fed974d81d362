"""Any input's bytes in, batches out: a recording or a text log, compressed or not."""

from collections.abc import Iterable, Iterator

from tracer.errors import InputError
from tracer.logs.driver_lines import Log
from tracer.recording.compression import BZIP2, MAGICS, ZSTD, Inflater
from tracer.recording.frames import MAGIC, Scanner
from tracer.recording.tables import Malformed
from tracer.recording.traces import Traces
from tracer.records.batch import Batch
from tracer.records.header import End, Header
from tracer.text import plural

MAX_LAYERS = 2  # of compression, as in trace.msgpack.zst.gz
LOG_BATCH = 8192  # records; a log's are gathered up to this many, unless `flush` is called
_LOG_STEP = 256 << 10
_SIGNS = (
    MAGIC,
    *(magic for magic in MAGICS if magic != BZIP2),
    *(b"BZh%d1AY" % n for n in range(10)),
)


class Parser:
    """`feed` and `finish` are iterators, so that a highly compressed input takes little memory.

    `problems` has a line for each thing that was wrong with the input, and `complete` says
    whether it was whole. Pass the same `traces` to the parsers of files that continue each other.
    A rotated log's parser is given that of the older file as `after`.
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
    ) -> None:
        self.problems: list[str] = []
        self.complete = True
        self.log_header = Header(target="log", page_size=page_size, settings={"file": name})
        self._name = name
        self._owns_traces = traces is None
        self._traces = Traces(where, headerless=headerless) if traces is None else traces
        self._before = self._traces.missing, self._traces.cut_short
        self._inflaters: list[Inflater] = []
        self._opening: bytes | None = (
            b""  # the innermost stream's first bytes, until they are known
        )
        self._scanner: Scanner | None = None
        self._log = Log(name, page_size)
        self._log_began = False
        if after:
            self.log_header, self._log = after.log_header, after._log
            self._log_began = after._log_began
            self._log.next_file(name)
        self._seam = b""
        self._size = self._frames = self._damaged = 0
        self._in_damage = False

    @property
    def has_ended(self) -> bool:
        """Whether this is a recording and every trace in it has its end frame."""
        return bool(self._frames) and not len(self._traces)

    @property
    def is_waiting(self) -> bool:
        """Whether lines of a log are held back until the next one that has a time."""
        return self._log.has_driver_line and self._log.is_waiting

    def feed(self, data: bytes) -> Iterator[Batch]:
        self._size += len(data)
        return self._through([data], 0)

    def flush(self, *, settle: bool = False) -> Iterator[Batch]:
        """Give a log's records now. With `settle`, also those that wait to know their time."""
        if settle:
            self._log.settle()
        if self._log.count():
            if not self._log_began:
                self._log_began = True
                yield Batch(header=self.log_header)
            yield self._log.take().with_origin(self.log_header)

    def _through(self, parts: Iterable[bytes | None], depth: int) -> Iterator[Batch]:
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
        if not magic and not self._log.has_driver_line:  # a recording with a damaged start?
            around, self._seam = self._seam + data, (self._seam + data)[-len(MAGIC) :]
            ours = (MAGIC,) if depth else (ZSTD, MAGIC)
            if magic := next((magic for magic in ours if magic in around), None):
                data = around[around.index(magic) :]
                self._damage()
        if magic == MAGIC:
            self._scanner = Scanner(self._name)
        elif magic:
            if len(self._inflaters) >= MAX_LAYERS:
                raise InputError(f"{self._name} is compressed many times over: decompress it first")
            self._inflaters.append(Inflater(self._name, magic))
            self._opening, self._seam = b"", b""
        else:
            for start in range(0, len(data), _LOG_STEP):
                self._log.feed(data[start : start + _LOG_STEP])
                if self._log.count() >= LOG_BATCH:
                    yield from self.flush()
            return
        yield from self._through([data], depth)

    def _take(self, bodies: Iterable[bytes | None]) -> Iterator[Batch]:
        for body in bodies:
            try:
                if body is None:
                    raise Malformed
                batches = self._traces.take(body, self._name)
            except Malformed:
                self._damage()
            else:
                self._frames += 1
                self._in_damage = False
                yield from batches

    def _damage(self) -> None:
        if not self._in_damage:
            self._damaged += 1
            self._traces.damage()
        self._in_damage = True

    def _gap(self) -> Iterator[Batch]:
        if self._scanner:
            yield from self._take(self._scanner.finish())
        elif self._log.has_driver_line:
            self._log.gap()
            self._in_damage = False
        self._damage()

    def finish(self, *, stopped: bool = False, continued: bool = False) -> Iterator[Batch]:
        """The input has ended or, if `stopped`, we chose to read no more of it.

        With `continued`, a log goes on in the file of the parser that comes `after` this one.
        """
        for depth, inflater in enumerate(self._inflaters):
            if not stopped:
                yield from self._through(inflater.finish(), depth + 1)
        is_cut = any(inflater.is_cut for inflater in self._inflaters)
        if self._scanner:
            if not stopped:
                yield from self._take(self._scanner.finish())
            yield from self._traces.close(continued_too=self._owns_traces)
            is_cut |= self._scanner.is_cut or self._traces.cut_short > self._before[1]
        elif warning := self._log.finish(whole=not stopped and not is_cut, continued=continued):
            self.problems.append(warning)
        yield from self.flush()
        if self._log.has_driver_line and not continued:
            end = End(time_ns=self._log.latest_ns, complete=not is_cut)
            yield Batch(header=self.log_header, end=end)
        if not (stopped or continued) and not self._frames and not self._log.has_driver_line:
            raise self._nothing(is_cut)
        self._judge(is_cut and not stopped)

    def _nothing(self, is_cut: bool) -> InputError:
        if not self._size:
            return InputError(
                f"{self._name} is empty, with no recording and no driver line: check what wrote it"
            )
        in_magic = (self._opening or b"")[:1] in (MAGIC[:1], ZSTD[:1])
        if is_cut or in_magic or self._scanner or self._damaged:
            return InputError(
                f"{self._name} is cut off or damaged before its first record: get another copy"
            )
        return InputError(
            f"{self._name} is not a recording and has no driver line in it: give a file from "
            "kfd-tracer record, or a log of lines like '9 9474895980 -4242 2716 1'"
        )

    def _judge(self, is_cut: bool) -> None:
        missing = self._traces.missing - self._before[0]
        cost = f", which cost {plural(missing, 'record')}" if missing else ""
        if self._damaged:
            self.problems.append(
                f"{self._name} is damaged in {plural(self._damaged, 'place')}{cost}: the rest was "
                "read, so take totals as lower bounds"
            )
        elif missing:
            self.problems.append(
                f"{self._name} comes after a gap of {plural(missing, 'record')}: look for a "
                "missing file, or take totals as lower bounds"
            )
        if is_cut:
            self.problems.append(
                f"{self._name} is cut short (its writer was killed, or still runs): it was read "
                "as far as it goes"
            )
        self.complete = not (self._damaged or missing or is_cut)
