"""The JSON that PyTorch's profiler writes, taken apart as it arrives.

Such a file can hold gigabytes in one array, `traceEvents`. ijson turns the bytes into tokens, and
only the few values that we use are kept, so memory does not depend on the file's size.

The profiler prints its JSON by hand, and some versions let through what JSON forbids: bytes that
are not UTF-8, control characters in names, `inf` or `nan` for a number, and a comma after the last
item. Those are mended before ijson sees them.
"""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

# The most text that one name or number may take, and the longest path of keys down to a value.
MAX_VALUE_BYTES = 16 << 20
MAX_PATH_LENGTH = 2048
# ijson spells out the path of every token in a piece before we can look at any of them.
_PIECE_BYTES = 4096
_ENCODING_BYTES = 4

_EVENT = "traceEvents.item"
_EVENT_FIELDS = {
    **{f"{_EVENT}.{key}": key for key in ("ph", "cat", "name", "pid", "tid", "ts", "dur")},
    **{f"{_EVENT}.args.{key}": key for key in ("correlation", "stream", "bytes", "size")},
    f"{_EVENT}.args.name": "label",
}
_EVENT_LISTS = {f"{_EVENT}.args.{key}.item": key for key in ("grid", "block")}
_FACTS = ("baseTimeNanoseconds", "host_name", "distributedInfo.rank")
_WANTED = frozenset({_EVENT, *_EVENT_FIELDS, *_EVENT_LISTS, *_FACTS})
_DIMENSIONS = 3

_OPENING = re.compile(
    r'\s*\{\s*"(schemaVersion|deviceProperties|baseTimeNanoseconds|distributedInfo|traceName)"'
    r'|\s*\{.*"traceEvents"\s*:\s*\[',
    re.DOTALL,
)
_NOT_A_NUMBER = re.compile(rb'": ?-?(?:inf|nan|NaN|Infinity)(?= *(?:[,}]|$))')
_LAST_COMMA = re.compile(rb",(?=[ \r]*\n\s*[]}])")  # a line break shows that it is in no name
_CONTROLS_TO_SPACES = bytes.maketrans(bytes(range(32)), b" " * 32)

# An event's keys that we use, and those of its `args`. A number with a fraction is a Decimal.
Event = dict[str, Any]


class Damaged(Exception):
    """The text stopped being JSON. The events before that place have been given."""


def recognises(head: bytes) -> bool:
    """Return whether a file that starts with these bytes, once decompressed, is such a trace."""
    return _OPENING.match(head.decode(json.detect_encoding(head), "replace")) is not None


class EventParser:
    """Bytes in, events out. `facts` gathers the top-level values, wherever in the file they are."""

    def __init__(self) -> None:
        # Not at the top, since every input is shown to `recognises`.
        import ijson  # type: ignore[import-untyped,unused-ignore]

        self.facts: dict[str, Any] = {}
        self._tokens = ijson.sendable_list()
        self._parser = ijson.parse_coro(self._tokens)
        self._errors = (ijson.JSONError, ValueError, ArithmeticError)
        self._decoder: codecs.IncrementalDecoder | None = None
        self._rest = b""
        self._bytes_without_token = 0
        self._event: Event = {}

    def feed(self, data: bytes) -> Iterator[Event]:
        """Yield the events that these bytes complete. Raises Damaged."""
        if self._decoder is None:
            data = self._rest + data
            self._rest = data
            if len(data) < _ENCODING_BYTES:
                return
            self._rest = b""
            self._decoder = codecs.getincrementaldecoder(json.detect_encoding(data))("replace")
        text = self._rest + self._decoder.decode(data).encode()
        # The last comma and what follows it wait, so that nothing to be mended is cut in two.
        end = max(text.rfind(b","), 0)
        if len(text) - end > _PIECE_BYTES:
            end = len(text)
        self._rest = text[end:]
        yield from self._parse(text[:end])

    def finish(self) -> Iterator[Event]:
        """Yield the last events. Raises Damaged if the file stops before its JSON does."""
        yield from self._parse(self._rest)
        try:
            self._parser.close()
        except self._errors:
            raise Damaged from None

    def _parse(self, text: bytes) -> Iterator[Event]:
        text = _LAST_COMMA.sub(b"", text).translate(_CONTROLS_TO_SPACES)
        text = _NOT_A_NUMBER.sub(b'": null', text)
        for start in range(0, len(text), _PIECE_BYTES):
            piece = text[start : start + _PIECE_BYTES]
            try:
                self._parser.send(piece)
            except self._errors:
                yield from self._take_events()
                raise Damaged from None
            if self._tokens:
                self._bytes_without_token = 0
                path_length = len(self._tokens[-1][0])
            else:
                self._bytes_without_token += len(piece)
                path_length = 0
            yield from self._take_events()
            if self._bytes_without_token > MAX_VALUE_BYTES or path_length > MAX_PATH_LENGTH:
                raise Damaged

    def _take_events(self) -> list[Event]:
        events = []
        for path, token, value in self._tokens:
            if path not in _WANTED:
                continue
            if path in _EVENT_FIELDS:
                self._event[_EVENT_FIELDS[path]] = value
            elif path == _EVENT:
                if token == "end_map":
                    events.append(self._event)
                    self._event = {}
            elif path in _EVENT_LISTS:
                items = self._event.setdefault(_EVENT_LISTS[path], [])
                if len(items) < _DIMENSIONS:
                    items.append(value)
            else:
                self.facts[path] = value
        self._tokens.clear()
        return events
