"""What a report costs, beside the C baseline's parsing of the same events, and how it grows."""

import json
from subprocess import DEVNULL

from benchmarks import events
from benchmarks.harness import KFD_TRACER, measure

REPORT = [KFD_TRACER, "report"]


def cpu(usages):
    return [usage.cpu_s for usage in usages]


def peak(usages):
    return [usage.peak_mb for usage in usages]


def growth(bench, name, large, small):
    bench.ratio(f"{name}, beside a tenth: CPU", cpu(large), cpu(small), "s", at_most=11)
    bench.ratio(f"{name}, beside a tenth: peak memory", peak(large), peak(small), "MB", at_most=2)


def storm(bench):
    count = 200_000 if bench.quick else 10_000_000
    log, large, small = events.log(count), events.recording(count), events.recording(count // 10)
    baseline, ours, tenth, of_log, page = bench.alternate(
        lambda: measure([events.baseline(), log]),
        lambda: measure([*REPORT, "--json", large]),
        lambda: measure([*REPORT, "--json", small]),
        lambda: measure([*REPORT, log]),
        lambda: measure([*REPORT, large, "--html", "-"]),
    )
    faults = sum(process["faults"] for process in json.loads(ours[0].stdout)["processes"])
    with open(log, "rb") as lines:
        assert faults == sum(line.startswith(b"7 ") for line in lines), "faults were missed"
    name = f"`report` of {count:,} events"
    bench.ratio(f"{name}, CPU", cpu(ours), cpu(baseline), "s", at_most=1)
    bench.limit(f"{name}, peak memory", peak(ours), "MB", at_most=300)
    growth(bench, name, ours, tenth)
    bench.ratio("The same from a text log, CPU", cpu(of_log), cpu(baseline), "s", at_most=1)
    bench.ratio("The same with `--html`, CPU", cpu(page), cpu(baseline), "s")
    bench.limit("The same with `--html`, peak memory", peak(page), "MB", at_most=300)


def scattered(number):
    """A fault and its migration, at an address that never comes again."""
    ns, page = number * 10**5, 0x7F0000000 + number * 7919 % 10**8 * 2
    yield f"7 {ns} -7 @{page:x}(d298) R\n"
    yield f"5 {ns + 1} -7 @{page:x}(1) 0->d298 0:0 1\n"
    yield f"6 {ns + 2 + number % 997} -7 @{page:x}(1) 0->d298 1 0\n"
    yield f"8 {ns + 1000 + number % 9973} -7 @{page:x}(d298) M\n"


def stalled(number, pid=7):
    for gpu in "d298", "2716":
        yield f"9 {number * 10**8} -{pid} {gpu} 1\n"
        yield f"a {number * 10**8 + 10**7 + number % 997} -{pid} {gpu} 0\n"


def shapes(bench):
    """Inputs that fill the tables, each of four events a step."""
    scale = 100 if bench.quick else 1
    for name, make, steps in (
        ("distinct ranges", scattered, 2_500_000 // scale),
        ("stalls", stalled, 2_500_000 // scale),
        ("processes", lambda number: stalled(number, number + 1), 50_000 // scale),
    ):
        for path, length in ("large.log", steps), ("small.log", steps // 10):
            with open(path, "w") as file:
                file.writelines(line for number in range(length) for line in make(number))
        large, small = bench.alternate(
            lambda: measure([*REPORT, "large.log"]), lambda: measure([*REPORT, "small.log"])
        )
        name = f"`report` of {steps:,} {name}"
        bench.ratio(f"{name}, beside a tenth: CPU", cpu(large), cpu(small), "s", at_most=11)
        bench.limit(f"{name}, peak memory", peak(large), "MB", at_most=300, baseline=peak(small))


def summary(bench):
    record = [KFD_TRACER, "record", "--force"]
    told, quiet = bench.alternate(
        lambda: measure([*record, "--", "true"], stderr=DEVNULL),
        lambda: measure([*record, "--quiet", "--", "true"], stderr=DEVNULL),
    )
    bench.ratio(
        "`record -- true` with its summary, beside `--quiet`: CPU", cpu(told), cpu(quiet), "s"
    )


def run(bench):
    storm(bench)
    shapes(bench)
    summary(bench)
