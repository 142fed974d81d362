"""Check kfd-tracer on a real AMD GPU, and print a result to send us: `nox -s hardware`.

It records workload.py with XNACK off and on, and compares the report's totals with the driver's
counters. It needs the HIP runtime. As root, it also checks that the probes name the workload's own
madvise as the cause of its stalls. The exit status is 1 if something differs.
"""

import argparse
import collections
import ctypes.util
import glob
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import attrs

import tracer
from tracer import records
from tracer.host import chips
from tracer.host.settings import read_settings
from tracer.kfd import device, native, topology
from tracer.text import printable
from tracer.version import VERSION

KFD_TRACER = [sys.executable, "-m", "tracer"]
WORKLOAD = Path(__file__).with_name("workload.py")
JIFFY_MS = 10  # at its longest; the driver times each stall in whole ones
AGREES, DIFFERS, UNUSED, UNKNOWN = "agrees", "DIFFERS", "not exercised", "cannot compare"


def find_hip():
    folders = filter(None, [os.environ.get("ROCM_PATH"), "/opt/rocm"])
    found = [
        path for folder in folders for path in sorted(glob.glob(f"{folder}/lib/libamdhip64.so*"))
    ]
    sonames = [f"libamdhip64.so.{major}" for major in (7, 6, 5)]
    for name in filter(None, [*found, ctypes.util.find_library("amdhip64"), *sonames]):
        load = [sys.executable, "-c", "import ctypes, sys; ctypes.CDLL(sys.argv[1])", name]
        if subprocess.run(load, capture_output=True).returncode == 0:
            return name
    return None


def obstacle():
    if not topology.list_gpus():
        return f"there is no AMD GPU in {topology.TOPOLOGY}"
    try:
        device.driver_version()
    except OSError as error:
        return str(device.open_error(error))
    return None


def verdict(ours, drivers, low, high, lost):
    """`low` and `high` bound what ours may be. After a loss, ours is only a lower bound."""
    if ours is None or drivers is None:
        return UNKNOWN
    if not ours and not drivers:
        return UNUSED
    if lost and ours < low:
        return UNKNOWN
    return AGREES if low <= ours <= high else DIFFERS


def compare(process, counters, page_size, lost):
    """Rows of (figure, ours, the driver's, verdict)."""
    stalled_ns, evicted = process["stalled_ns"], counters.get("evicted_ms")
    # Events are written before the queues stop or start, and the counter after.
    slack = JIFFY_MS * max(process["stalls"] or 0, 1) + 0.1 * (evicted or 0)
    stalled_ms = None if stalled_ns is None else round(stalled_ns / 1e6)
    faults = counters.get("faults")
    rows = [
        ("ms stalled", stalled_ms, evicted, (evicted or 0) - slack, (evicted or 0) + slack),
        # The counter includes repeated and stale faults, which have no event.
        ("faults", process["faults"], faults, 1, faults),
    ]
    # Events give the size that was asked for, and the counters what moved.
    for way, name in ("gpu", "page_in"), ("host", "page_out"):
        ours, moved = process[f"bytes_to_{way}"], counters.get(name)
        pages = None if ours is None else ours // page_size
        rows.append((f"pages to {way}", pages, moved, moved, float("inf") if moved else 0))
    return [(*row[:3], verdict(*row[1:], lost)) for row in rows]


def totals(report):
    """The report's figures for the workload, which is the only process in the recording."""
    names = "stalls", "stalled_ns", "faults", "bytes_to_gpu", "bytes_to_host"
    found = {name: [getattr(process, name) for process in report.processes] for name in names}
    # With no process at all they are zero: a trace that missed everything must differ.
    return {name: None if None in values else sum(values) for name, values in found.items()}


def probes_verdict(method, stalls, causes, pid):
    """Every stall should have a cause, and some should be the madvise that `pid` called."""
    if method is None:
        return UNKNOWN
    if not stalls:
        return UNUSED
    is_named = any((each.cause, each.culprit_pid) == ("madvise", pid) for each in causes)
    return AGREES if is_named and sum(each.stalls for each in causes) >= stalls else DIFFERS


def judge_probes(header, report):
    settings = header.settings["causes"]
    causes = [cause for process in report.processes for cause in process.causes]
    found = probes_verdict(settings["method"], totals(report)["stalls"], causes, header.pid)
    if settings["method"] is None:
        print(f"  probes: none, because {settings['cause']}: {found}")
    else:
        named = ", ".join(f"{each.stalls} by {each.cause}" for each in causes) or "no cause"
        print(f"  probes: {settings['method']} on {', '.join(settings['probes'])}")
        print(f"  causes: {named}: {found}")
    return found


def judge_versions(versions):
    """A real driver gives its firmware's versions, so a report that has none has missed them."""
    found = AGREES
    if versions.kernel != os.uname().release or versions.tracer != VERSION:
        found = DIFFERS
    elif not versions.firmware:
        found = UNKNOWN if is_a_rig() else DIFFERS
    print(f"  versions: {printable(json.dumps(attrs.asdict(versions)))}: {found}")
    return found


def is_a_rig():
    return os.path.exists("/dev/kfd-inject") or "ROCM_RIG_SYSFS" in os.environ


def run(library, xnack, folder):
    """Print one run's result, and return its verdicts."""
    path, result = folder / f"xnack-{xnack}.msgpack", folder / f"xnack-{xnack}.json"
    workload = [sys.executable, WORKLOAD, library, result]
    done = subprocess.run(
        [*KFD_TRACER, "record", "--quiet", "--force", "-o", path, "--", *workload],
        env=os.environ | {"HSA_XNACK": str(xnack)},
        capture_output=True,
        text=True,
        errors="replace",
    )
    print(f"\nHSA_XNACK={xnack}")
    for line in done.stderr.splitlines()[-20:]:
        print(f"  {printable(line)}")
    if done.returncode:
        print(f"  the recording FAILED with status {done.returncode}")
        return [DIFFERS]
    return judge(path, result)


def judge(path, result):
    found = json.loads(result.read_text())
    print(f"  HIP {found['hip']};", "; ".join(f"{k}: {v}" for k, v in found["steps"].items()))
    with tracer.read(path) as recording:
        everything, header = list(recording.records()), recording.header
    kinds = collections.Counter(record.kind for record in everything)
    print(f"  events: {json.dumps(header.settings['kfd'])}")
    print("  records:", ", ".join(f"{number} {kind}" for kind, number in sorted(kinds.items())))
    unknown = [record.text for record in everything if isinstance(record, records.Unknown)]
    for text in unknown[:10]:
        print(f"  a line that was NOT UNDERSTOOD: {printable(text)}")
    lost = any(isinstance(r, records.Lost) and r.where == "driver" for r in everything)
    with tracer.read(path, until=f"{found['time_ns'] - header.start_ns}ns") as recording:
        report = tracer.analysis.analyse(recording)
    ours = totals(report)
    rows = compare(ours, found["counters"] or {}, header.page_size, lost or kinds["dropped"])
    for row in [("", "ours", "driver's", ""), *rows]:
        print("  {:<14} {:>10} {:>10}  {}".format(*("?" if x is None else x for x in row)).rstrip())
    verdicts = [row[3] for row in rows]
    verdicts.append(judge_probes(header, report))
    # Versions that agree prove nothing about events, so they can only fail the check.
    if judge_versions(report.hosts[0].versions) == DIFFERS or unknown:
        verdicts.append(DIFFERS)
    return verdicts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", help="libamdhip64, if it is not in a usual place")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the recordings here")
    options = parser.parse_args()
    if reason := obstacle():
        print(f"skipped: {reason}")
        return 0
    if not (library := options.library or find_hip()):
        print("skipped: libamdhip64 was not found; set ROCM_PATH, or give --library")
        return 0
    gpus = topology.list_gpus()
    if is_a_rig():
        print("SIMULATED: this is a test rig, and says nothing about hardware")
    print(f"kfd-tracer {VERSION} {'with' if native.MODULE else 'without'} its C part")
    print("Linux {}, KFD {}.{}".format(os.uname().release, *device.driver_version()))
    models = collections.Counter(f"{gpu.architecture} ({gpu.device_id or 0:#x})" for gpu in gpus)
    print("GPUs:", ", ".join(f"{number} of {model}" for model, number in models.items()))
    wanted = "amdgpu.version", "amdgpu.noretry"
    print("Driver:", {name: text for name, text in read_settings().items() if name in wanted})
    modes = [0] if all(chips.has_xnack(gpu) is False for gpu in gpus) else [0, 1]
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        verdicts = [found for xnack in modes for found in run(library, xnack, folder)]
    outcome = (
        "FAILED" if DIFFERS in verdicts else "passed" if AGREES in verdicts else "inconclusive"
    )
    print(f"\nResult: {outcome}. Whatever it is, please send us all of the above in an issue.")
    return int(DIFFERS in verdicts)


if __name__ == "__main__":
    sys.exit(main())
