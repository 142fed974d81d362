"""The check of the kernel probes that prove who stopped a job's queues."""

import contextlib

from tracer.doctor.findings import Check
from tracer.errors import UnavailableError
from tracer.perf import pmus
from tracer.perf.probes import definitions
from tracer.perf.probes.probe_set import ProbeSet
from tracer.perf.probes.refusals import NoDriverError


def check() -> Check:
    """Say how causes would be found, by attaching the probes to one CPU for a moment."""
    try:
        with contextlib.closing(ProbeSet(cpus=pmus.online_cpus()[:1])) as probes:
            method, limits = probes.method, probes.limits
    except NoDriverError:
        return Check("causes", "note", "there is nothing to probe without the driver")
    except UnavailableError as error:
        detail = f"the cause of a stall can only be guessed, because {error.cause}"
        return Check("causes", "gap", detail, error.remedy)
    if limits:
        detail = f"{method} name who stops a job's queues, but {limits[0].cause}"
        if method == "tracepoints":
            detail = limits[0].cause
        return Check("causes", "gap", detail, limits[0].remedy)
    detail = "kprobes prove who stops a job's queues"
    if not definitions.are_possible():
        remedy = "for it, run as root after mount -t tracefs nodev /sys/kernel/tracing"
        return Check("causes", "ok", f"{detail}; --invalidations also needs tracefs", remedy)
    return Check("causes", "ok", detail)
