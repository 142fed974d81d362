"""Rows that an export works out from a trace's records, by the same rules as the report.

They are records so that every format can write them. No recording holds them.
"""

import attrs

from tracer.records.base import I32, U64, Outcome, Record


@attrs.frozen(kw_only=True)
class ProcessStall(Record):
    """One stall of one process, on however many GPUs. Their durations add up to the report's.

    `duration_ns` is None if the stall's end was lost. `cause` and the culprit are None unless the
    kernel's probes saw who stopped the queues. `site` is then the culprit's function and line,
    and `description` says it all in words.
    """

    kind = "process_stall"
    duration_ns: int | None
    outcome: Outcome
    pid: I32
    name: str | None
    job: str | None
    rank: I32 | None
    container: str | None
    gpu_ids: tuple[int, ...]
    triggers: tuple[str, ...]
    retries: int
    cause: str | None = None
    culprit_pid: I32 | None = None
    culprit_name: str | None = None
    culprit_job: str | None = None
    site: str | None = None
    description: str | None = None


@attrs.frozen(kw_only=True)
class Incident(Record):
    """A fault, a hang, a reset or the like, with the fields that it has in the report.

    It lasts from its first sign to its last, which for a reset is the recovery. `stamp` is its
    date as a text log wrote it, and `lines` are the kernel log's lines about it.
    """

    kind = "incident"
    duration_ns: int | None
    id: str
    description: str
    stamp: str | None
    pci_address: str | None
    gpu_ids: tuple[int, ...]
    pid: I32 | None
    name: str | None
    count: int
    suspect: str | None
    recovered: bool | None
    address: U64 | None
    access: str | None
    client: str | None
    lines: tuple[str, ...]


KINDS: tuple[type[Record], ...] = (ProcessStall, Incident)
