"""Questions about an always-on folder, whose history is tests/support/history.py's.

Set KFD_TRACER_BASELINE to another release's kfd-tracer, to compare on a folder with no index.
"""

import json
import os
import shutil

from benchmarks.harness import CACHE, KFD_TRACER, measure
from support import history

NODES = 16
DAY, WEEK = 24, 168


def kept(name, write):
    """Make a folder once, since a week of 16 nodes takes minutes."""
    path, partial = CACHE / "history" / name, CACHE / "history" / "partial"
    if not path.exists():
        shutil.rmtree(partial, ignore_errors=True)
        partial.parent.mkdir(parents=True, exist_ok=True)
        write(partial)
        partial.rename(path)
    return path


def packed(hours, node=1):
    host = f"node{node}"
    made = history.batches(host, hours, each_second=False)
    return kept(f"{host}-{hours}h", lambda path: history.write_packed(path, made, host=host))


def unpacked(hours):
    made = history.batches("node1", hours, each_second=True)
    return kept(f"unpacked-{hours}h", lambda path: history.write_unpacked(path, made))


def report(*arguments, stalls, command=KFD_TRACER):
    """Return a side for `alternate`, which also checks the answer."""

    def side():
        usage = measure([command, "report", "--json", *arguments])
        found = sum(process["stalls"] for process in json.loads(usage.stdout)["processes"])
        assert found == stalls, (arguments, found)
        return usage

    return side


def cpu(usages):
    return [usage.cpu_s for usage in usages]


def a_minute(bench, short, long):
    questions = {
        "--around reset": ["--around", "reset", "--margin", "30s"],
        "--since -1m": ["--since", "-1m"],
        "--until 1m": ["--until", "1m"],
    }
    for name, options in questions.items():
        sides = (report(packed(hours), *options, stalls=6) for hours in (long, short))
        ours, baseline = bench.alternate(*sides)
        title = f"`{name}` in {long} h, beside {short} h, CPU"
        bench.ratio(title, cpu(ours), cpu(baseline), "s", at_most=1.5)


def a_week(bench, hours):
    sides = (report(packed(each), stalls=360 * each) for each in (hours, 1))
    week, hour = bench.alternate(*sides)
    bench.ratio(f"`report` on {hours} h, beside 1 h, CPU", cpu(week), cpu(hour), "s", at_most=10)
    bench.limit("The same, peak memory", [usage.peak_mb for usage in week], "MB", at_most=300)


def many_nodes(bench, hours, nodes):
    folders = [packed(hours, node) for node in range(1, nodes + 1)]
    many, one = bench.alternate(
        report("--by", "job", *folders, stalls=360 * hours * nodes),
        report("--by", "job", folders[0], stalls=360 * hours),
    )
    title = f"`report --by job` on {hours} h of {nodes} nodes, beside one"
    bench.ratio(f"{title}, CPU", cpu(many), cpu(one), "s", at_most=nodes)
    walls = ([usage.wall_s for usage in side] for side in (many, one))
    cores = len(os.sched_getaffinity(0))
    bench.ratio(f"The same, elapsed on {cores} cores", *walls, "s", at_most=nodes)
    bench.limit("The same, peak memory of a process", [usage.peak_mb for usage in many], "MB")


def no_index(bench, hours):
    title = f"`report` on {hours} h with no index, CPU"
    side = report(unpacked(hours), stalls=360 * hours)
    other = os.environ.get("KFD_TRACER_BASELINE")
    if other is None:
        bench.limit(title, cpu(*bench.alternate(side)), "s")
        return
    ours, theirs = bench.alternate(side, report(unpacked(hours), stalls=360 * hours, command=other))
    bench.ratio(title, cpu(ours), cpu(theirs), "s", at_most=0.2)


def run(bench):
    a_minute(bench, *((1, 2) if bench.quick else (DAY, 10 * DAY)))
    a_week(bench, 2 if bench.quick else WEEK)
    many_nodes(bench, *((2, 2) if bench.quick else (WEEK, NODES)))
    no_index(bench, 1 if bench.quick else DAY)
