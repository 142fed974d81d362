"""The values of Prometheus series, whose number is bounded whatever comes in.

Past a bound, counts go to a series with the label value "other", so sums stay right. A job's
series, or a host's, are dropped once nothing has used them for a while.
"""

from typing import NamedTuple

from tracer.records.header import Header
from tracer.sinks.families import Family
from tracer.text import MINUTE_NS, printable

MAX_SERIES = 100_000
MAX_HOSTS = 4096
MAX_GPUS = 128  # of one host
MAX_PLACES = 16  # of loss, on one host
MAX_LABEL = 64
# How long a job's series outlive its last process, and a host's its last trace.
KEEP_NS = 10 * MINUTE_NS

OTHER = "other"
UNKNOWN = "unknown"
_OPEN_LABELS = ("gpu_id", "pci_address", "cause")  # those with many values


class Key(NamedTuple):
    """A series of one host and job. `labels` are the values of the family's own labels."""

    family: Family
    labels: tuple[str, ...] = ()


Values = dict[Key, float]


class Group(NamedTuple):
    """The series of one host or one job, and the labels that they share."""

    labels: dict[str, str]
    values: Values


def label(text: object) -> str:
    """Return outside text as a label's value, which is short and has no control character."""
    return printable(str(text)[:MAX_LABEL])[:MAX_LABEL]


class Host:
    """One host's series, by job. Those that belong to no job are under None."""

    def __init__(self, labels: dict[str, str]) -> None:
        self.labels = labels
        self.values: dict[str | None, Values] = {None: {}}
        self.used_ns: dict[str | None, int] = {}
        self._gpus: set[int] = set()
        self._places = {"driver", "sink"}

    def gpu(self, gpu_id: int | None) -> str:
        """Return the value of the label `gpu_id`."""
        if gpu_id is None:
            return UNKNOWN
        if len(self._gpus) < MAX_GPUS:
            self._gpus.add(gpu_id)
        return str(gpu_id) if gpu_id in self._gpus else OTHER

    def place(self, where: str) -> str:
        """Return the value of the label `where`."""
        name = label(where)
        if len(self._places) < MAX_PLACES:
            self._places.add(name)
        return name if name in self._places else OTHER


class SeriesTable:
    """All hosts' series. Set `now_ns` before using it. `size` is the number of series."""

    def __init__(self, max_jobs: int) -> None:
        self.now_ns = 0
        self.size = 0
        self._max_jobs = max_jobs
        self._hosts: dict[tuple[str, bool], Host] = {}

    def host(self, header: Header) -> Host:
        """Return the host that a trace's series belong to."""
        name = label(header.host or UNKNOWN)
        if (name, header.simulated) not in self._hosts and len(self._hosts) >= MAX_HOSTS:
            name = OTHER
        if (name, header.simulated) not in self._hosts:
            labels = {"host": name}
            if header.simulated:
                labels["simulated"] = "true"
            self._hosts[name, header.simulated] = Host(labels)
            self.keep(self._hosts[name, header.simulated], None)
        return self._hosts[name, header.simulated]

    def keep(self, host: Host, job: str | None) -> str | None:
        """Note that a job's series are in use, and return the job that they are kept under."""
        if job not in host.values:
            named = len(host.values.keys() - {None, OTHER})
            if job is not None and (named >= self._max_jobs or self.size >= MAX_SERIES):
                job = OTHER
            host.values.setdefault(job, {})
        host.used_ns[job] = self.now_ns
        return job

    def add(self, host: Host, job: str | None, key: Key, amount: float) -> None:
        """Add to a series. Adding 0 makes sure that it exists."""
        values, key = self._find(host, job, key)
        values[key] += amount

    def raise_to(self, host: Host, job: str | None, key: Key, value: float) -> None:
        """Give a gauge this value, unless it has a higher one."""
        values, key = self._find(host, job, key)
        values[key] = max(values[key], value)

    def zero(self, family: Family) -> None:
        """Set every series of a gauge to 0."""
        for host in self._hosts.values():
            for values in host.values.values():
                values.update([(key, 0) for key in values if key.family is family])

    def remove(self, host: Host, family: Family) -> None:
        """Drop a host's series of one family."""
        for values in host.values.values():
            for key in [key for key in values if key.family is family]:
                del values[key]
                self.size -= 1

    def groups(self) -> list[Group]:
        """Drop what has not been used for long, and return a copy of the rest."""
        self._expire()
        groups = []
        for host in self._hosts.values():
            for job, values in host.values.items():
                labels = host.labels if job is None else host.labels | {"job_id": job}
                groups.append(Group(labels, dict(values)))
        return groups

    def _find(self, host: Host, job: str | None, key: Key) -> tuple[Values, Key]:
        values = host.values[self.keep(host, job)]
        if key not in values and self.size >= MAX_SERIES:
            # Our own few words for the other labels add only a bounded number of series.
            named = zip(key.family.labels, key.labels, strict=True)
            labels = tuple(OTHER if name in _OPEN_LABELS else value for name, value in named)
            key = Key(key.family, labels)
        if key not in values:
            values[key] = 0
            self.size += 1
        return values, key

    def _expire(self) -> None:
        for name, host in list(self._hosts.items()):
            for job, used_ns in list(host.used_ns.items()):
                if self.now_ns - used_ns > KEEP_NS:
                    self.size -= len(host.values.pop(job))
                    del host.used_ns[job]
            if None not in host.values:
                self.size -= sum(map(len, host.values.values()))
                del self._hosts[name]
