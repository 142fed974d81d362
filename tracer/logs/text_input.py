"""The one way in for every input that is not a recording. Its content says what it is.

A PyTorch trace is known by how it begins. Anything else is split into lines and shown to three
readers at once, each of which passes cheaply over what is not its own: the driver's event lines,
a kernel log or a job's stderr, and an `HSA_SVM_PROFILE` log. So a file that mixes them, such as a
whole journal, gives a trace from each.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from tracer.errors import InputError
from tracer.logs import torch_json
from tracer.logs.driver_text import DriverText
from tracer.logs.kernel_text import KernelText
from tracer.logs.lines import LineSplitter
from tracer.logs.svm_profile import SvmProfile
from tracer.records.batch import Batch
from tracer.records.header import Header
from tracer.text import format_size

if TYPE_CHECKING:
    from tracer.logs.torch_trace import TorchTrace

MAX_BARREN_BYTES = 64 << 20  # with no line in them, or none of the driver's in its own log
MAX_UNRECOGNISED_BYTES = 1 << 30  # a job's log may be long, and have its crash at the very end

_STEP = 256 << 10  # small enough to stay in the processor's cache while it is searched
_JSON_OPENING = 4096
_SHORT_OPENING = 4096  # within which another tool's output names itself
_WHAT_WE_READ = (
    "give a file from kfd-tracer record, a kernel log (journalctl -k, dmesg), a job's stderr with "
    "the runtime's error, an HSA_SVM_PROFILE log, a PyTorch trace, or a log of lines like "
    "'9 9474895980 -4242 2716 1'"
)

_Reader = DriverText | KernelText | SvmProfile


class TextInput:
    """Reads one text, or the files of a rotated log one after another.

    `name` is the file's, for messages. `beside` has the headers of the recordings among the same
    inputs: a log of the same host and time is put on their clock. The methods that yield batches
    must be run to their end, and may raise InputError. After `finish`, `problems` has this file's
    warnings, and `complete` is false if its own content shows that it was cut short.
    """

    def __init__(self, name: str, page_size: int = 4096, beside: Sequence[Header] = ()) -> None:
        self.problems: list[str] = []
        self.complete = True
        self._name = name
        self._splitter = LineSplitter()
        self._driver = DriverText(name, page_size)
        self._kernel = KernelText(name, beside)
        self._profile = SvmProfile(name, beside)
        self._opening: bytes | None = b""  # held until it shows whether this is a PyTorch trace
        self._torch: TorchTrace | None = None
        self._size = 0
        self._is_empty_journal = False

    @property
    def header(self) -> Header:
        """The header of the driver's event lines, which also serves before any line has come."""
        return self._driver.header

    @property
    def recognised(self) -> bool:
        """Whether the text so far is of a kind that we read."""
        return self._torch is not None or bool(self._readers())

    @property
    def is_waiting(self) -> bool:
        """Whether lines are held back that `flush(settle=True)` would give."""
        return any(reader.is_waiting for reader in self._readers())

    def _readers(self) -> list[_Reader]:
        """Return the readers that the text is for."""
        is_another_format = self._kernel.has_content or self._profile.recognised
        readers: list[_Reader] = []
        # The driver's untimed lines are so short that other logs hold look-alikes.
        if self._driver.has_timed_line or (self._driver.recognised and not is_another_format):
            readers.append(self._driver)
        if self._profile.recognised:
            readers.append(self._profile)
        if self._kernel.has_content or (self._kernel.recognised and not readers):
            readers.append(self._kernel)
        return readers

    def feed(self, data: bytes) -> Iterator[Batch]:
        """Take the next bytes. Yields batches only when they are full; see `flush`."""
        if self._opening is not None:
            data = self._opening + data
            if _may_be_one_json_value(data):
                self._opening = data
                return
            self._open(data)
        if self._torch:
            self._torch.feed(data)
            return
        for start in range(0, len(data), _STEP):
            self._read(self._splitter.feed(data[start : start + _STEP]))
            for reader in self._readers():
                if reader.is_full:
                    yield from reader.take()

    def _open(self, opening: bytes) -> None:
        self._opening = None
        if torch_json.recognises(opening):
            from tracer.logs.torch_trace import TorchTrace  # it brings sqlite with it

            self._torch = TorchTrace(self._name)

    def _read(self, block: bytes) -> None:
        if self._size < _SHORT_OPENING and b"EVENT LISTENING:" in block[:_SHORT_OPENING]:
            raise InputError(
                f"{self._name} is the output of amd-smi event, which cuts addresses to 32 bits "
                "and garbles migrations",
                remedy="record the job with kfd-tracer record, or give its kernel log",
            )
        if self._size < _SHORT_OPENING and b"-- No entries --" in block[:_SHORT_OPENING]:
            self._is_empty_journal = True
        self._size += len(block)
        # Skimming for the driver's event lines is the dearest search, so it is given up.
        if self._driver.recognised or self._driver.barren_bytes <= MAX_BARREN_BYTES:
            block = self._driver.feed(block)
        if block:
            self._kernel.feed(block)
            self._profile.feed(block)
        is_only_driver_lines = self._readers() == [self._driver]
        if self._splitter.junk_bytes > MAX_BARREN_BYTES or (
            is_only_driver_lines and self._driver.barren_bytes > MAX_BARREN_BYTES
        ):
            raise self._barren(MAX_BARREN_BYTES)
        if self._size > MAX_UNRECOGNISED_BYTES and not self.recognised:
            raise self._barren(MAX_UNRECOGNISED_BYTES)

    def _barren(self, size_bytes: int) -> InputError:
        return InputError(
            f"{self._name} has no driver line in {format_size(size_bytes)} on end",
            remedy="check that it is the right file, or pick out the driver's lines with grep",
        )

    def flush(self, *, settle: bool = False) -> Iterator[Batch]:
        """Yield the records so far. With `settle`, also those that wait for a later line."""
        for reader in self._readers():
            if settle:
                reader.settle()
            yield from reader.take()

    def gap(self) -> None:
        """Note that bytes are missing here, so that the line that they cut is not trusted."""
        self._splitter.take_rest()
        for reader in self._readers():
            reader.gap()

    def next_file(self, name: str) -> None:
        """Go on in another file of the same log, which has its own encoding and warnings."""
        self._name, self._splitter, self.problems = name, LineSplitter(), []

    def finish(
        self, *, whole: bool = True, continued: bool = False, complete: bool = True
    ) -> Iterator[Batch]:
        """End this file. Its last line counts only if it is `whole`.

        Unless the log is `continued` in another file, its traces end, marked as `complete` or not.
        """
        if self._opening is not None:
            opening = self._opening
            self._open(opening)
            yield from self.feed(opening)
        if self._torch:
            yield from self._torch.finish()
            self.problems += self._torch.problems
            self.complete = self._torch.complete
            self._torch.problems = []
            return
        rest = self._splitter.take_rest()
        if whole:
            self._read(rest)
        for reader in self._readers():
            yield from reader.take() if continued else reader.finish(complete=complete)
            warning = None if isinstance(reader, KernelText) else reader.take_warning(self._name)
            if warning:
                self.problems.append(warning)

    def refusal(self) -> InputError:
        """Return the error for a text that was not recognised."""
        if self._is_empty_journal:
            return InputError(
                f"{self._name} is journalctl's answer that it has no entries",
                remedy="run it with sudo, and see journalctl --list-boots for what it kept",
            )
        return InputError(
            f"{self._name} is not a recording, and has no driver line or kernel log in it",
            remedy=_WHAT_WE_READ,
        )


def _may_be_one_json_value(opening: bytes) -> bool:
    """Whether too little has come to tell a PyTorch trace from a log of one object a line."""
    text = opening.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xfe\xff \t\r\n")
    if len(opening) >= _JSON_OPENING or (text and not text.startswith(b"{")):
        return False
    first_line, newline, _ = text.partition(b"\n")
    return not (newline and first_line.rstrip().endswith(b"}"))
