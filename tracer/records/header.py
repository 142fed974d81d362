"""Where a batch comes from, and how its trace ended."""

from collections.abc import Hashable
from typing import Any

import attrs


@attrs.frozen(kw_only=True)
class Gpu:
    """One GPU, or one partition of one. `gpu_id` is the number that events carry."""

    gpu_id: int
    node: int | None = None
    name: str | None = None
    architecture: str | None = None
    pci_address: str | None = None
    render_minor: int | None = None
    unique_id: int | None = None
    device_id: int | None = None
    partition: int | None = None
    is_apu: bool | None = None
    has_svm: bool | None = None
    simulated: bool = False


@attrs.frozen(kw_only=True, eq=False)
class Header:
    """The facts that hold for a whole trace. A text log has few of them.

    `target` is "command", "pid", "self", "all" or "log". `start_ns` and `start_unix_ns` are one
    moment on both clocks. `settings` holds what each source says about how it ran.
    """

    trace_id: str | None = None
    tracer_version: str | None = None
    host: str | None = None
    kernel: str | None = None
    boot_id: str | None = None
    page_size: int | None = None
    start_ns: int | None = None
    start_unix_ns: int | None = None
    target: str | None = None
    pid: int | None = None
    command: tuple[str, ...] | None = None
    gpus: tuple[Gpu, ...] = ()
    simulated: bool = False
    settings: dict[str, Any] = attrs.field(factory=dict)

    def unix_ns(self, time_ns: int | None) -> int | None:
        """The wall-clock time of a record's `time_ns`, where both are known."""
        if time_ns is None or self.start_ns is None or self.start_unix_ns is None:
            return None
        return time_ns - self.start_ns + self.start_unix_ns


@attrs.frozen(kw_only=True)
class End:
    """The end of a trace, or of as much of it as we hold.

    `complete` is False if it was cut short or damaged. `running` is True if its recorder is still
    writing it. In either case, `time_ns` is the last time that it is known to have.
    """

    time_ns: int | None
    complete: bool = True
    running: bool = False


NO_HEADER = Header()


def trace_key(header: Header) -> Hashable:
    """Return what the batches of one trace share, in whichever files and on every reading.

    Two stretches of one trace with a hole between them count as two traces.
    """
    if header.trace_id:
        return header.trace_id, header.start_ns
    file = header.settings.get("file")
    return (file, header.boot_id, header.start_ns) if isinstance(file, str) else header
