"""What `record`, `tail` or `top` is about to run, as its options build it up."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, TypeVar

if TYPE_CHECKING:
    from tracer.records import Record
    from tracer.trace.nursery import Sink, Source, Trace

F = TypeVar("F", bound=Callable[..., Any])


class Plan:
    """Each module in `options/` has `OPTIONS`, and a `configure(plan, options)` that adds here."""

    def __init__(self) -> None:
        self.target: Literal["command", "pid", "all", "from"] = "all"
        self.command: tuple[str, ...] = ()
        self.pid: int | None = None
        self.duration_ns: int | None = None
        self.sources: list[Source] = []
        self.sinks: list[Sink] = []
        # The driver's events to ask for, or None for all.
        self.kfd_kinds: Sequence[type[Record]] | None = None
        # The recording that is written, if it is one file.
        self.recording: str | None = None
        self.strict = False
        # Set by running it: the trace, once it has started, and whether a source or sink failed.
        self.trace: Trace | None = None
        self.failed = False
        self.interrupted_by: int | None = None  # a signal that came before the start


def with_options(*groups: ModuleType) -> Callable[[F], F]:
    """Give a command the options of these groups."""

    def decorate(function: F) -> F:
        for group in reversed(groups):
            for option in reversed(group.OPTIONS):
                function = option(function)
        return function

    return decorate
