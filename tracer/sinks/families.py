"""The metrics that we give to Prometheus. Their names and labels are promised to stay."""

from typing import NamedTuple

from tracer import records


class Family(NamedTuple):
    """One metric. Every series has the label `host`, then `job_id` if `per_job`, then `labels`.

    `needs` is the kind of event that it is counted from. Where that is measured, it starts at 0.
    """

    name: str
    help: str
    labels: tuple[str, ...] = ("gpu_id",)
    needs: type[records.Record] | None = None
    per_job: bool = False

    @property
    def is_counter(self) -> bool:
        """Whether it only ever rises. The others are gauges."""
        return self.name.endswith("_total")


STALLS = Family(
    "kfd_stalls_total",
    "Times that the driver stopped a process's work on a GPU, counted when each ends.",
    needs=records.QueueEvict,
    per_job=True,
)
STALL_SECONDS = STALLS._replace(
    name="kfd_stall_seconds_total", help="Time in stalls that have ended, summed over processes."
)
STALL_AGE = STALLS._replace(
    name="kfd_open_stall_age_seconds", help="Age of the oldest stall that is still open, or 0."
)
CAUSE_SECONDS = STALLS._replace(
    name="kfd_stall_cause_seconds_total",
    help="Time in stalls by their cause, summed over processes. A stall on many GPUs counts once.",
    labels=("cause",),
)
FAULTS = Family(
    "kfd_page_faults_total",
    "Times that a GPU touched memory that was not yet mapped for it.",
    needs=records.FaultStart,
    per_job=True,
)
MIGRATED = Family(
    "kfd_migrated_bytes_total",
    "Bytes that the driver set out to move between the host's memory and a GPU's.",
    ("gpu_id", "direction"),
    needs=records.MigrateStart,
    per_job=True,
)
RESETS = Family("kfd_resets_total", "GPU resets.", needs=records.ResetStart)
VM_FAULTS = Family(
    "kfd_vm_faults_total", "Forbidden memory accesses by a GPU.", needs=records.VmFault
)
THROTTLES = Family(
    "kfd_throttle_events_total", "Reports that a GPU slowed itself down.", needs=records.Throttle
)
INCIDENTS = Family(
    "kfd_incidents_total",
    "Faults, hangs, resets and the like, from the driver's events and the kernel log.",
    ("incident",),
)
LAST_INCIDENT = Family(
    "kfd_last_incident_timestamp_seconds",
    "When a recent incident was last seen, and on which GPU. A fatal one ends or hangs a job.",
    ("incident", "pci_address", "fatal"),
)
GAPS = Family("kfd_loss_gaps_total", "Places where records are or may be missing.", ("where",))
LOST = Family("kfd_lost_records_total", "Missing records, where they can be counted.", ("where",))
UP = Family("kfd_tracer_up", "1 while a trace of this host is running.", ())
INFO = Family("kfd_tracer_info", "What the trace can see.", ("version", "coverage"))

FAMILIES = (
    *(STALLS, STALL_SECONDS, STALL_AGE, CAUSE_SECONDS, FAULTS, MIGRATED),
    *(RESETS, VM_FAULTS, THROTTLES, INCIDENTS, LAST_INCIDENT),
    *(GAPS, LOST, UP, INFO),
)
