"""examples/monitoring, against Debian's Prometheus, promtool and systemd-analyze."""

import contextlib
import json
import re
import shutil
import subprocess
import urllib.parse

import attrs
import pytest
import yaml

from support import KFD_TRACER, ROOT, cli, need_program
from support.fleet import (
    faults,
    free_port,
    get,
    reset,
    running,
    running_cli,
    stall,
    wait_until,
)
from support.recordings import GPU0, GPU1, header, write_batches
from tracer import Batch, records
from tracer.sinks.families import FAMILIES

EXAMPLES = ROOT / "examples" / "monitoring"
KINDS = ["queue_evict", "fault_start", "migrate_start", "reset_start", "vm_fault", "throttle"]
MES_HANG = "amdgpu 0000:0a:00.0: amdgpu: MES failed to respond to msg=REMOVE_QUEUE"


def check(program, *arguments, **options):
    command = [need_program(program), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_promtool_accepts_the_rules_and_each_fires_when_it_should():
    check("promtool", "check", "config", EXAMPLES / "prometheus.yml")
    check("promtool", "test", "rules", EXAMPLES / "alerts_test.yml")
    (group,) = yaml.safe_load((EXAMPLES / "alerts.yml").read_text())["groups"]
    tested = re.findall(r'alertname="(\w+)"', (EXAMPLES / "alerts_test.yml").read_text())
    assert set(tested) == {rule["alert"] for rule in group["rules"]}


def test_the_examples_and_the_docs_name_only_metrics_that_exist():
    names = {family.name for family in FAMILIES}
    for path in EXAMPLES.iterdir():
        assert set(re.findall(r"\bkfd_\w+", path.read_text())) <= names
    assert set(re.findall(r"\bkfd_\w+", (ROOT / "docs" / "metrics.md").read_text())) == names


def test_systemd_accepts_the_unit_and_finds_it_hardened(tmp_path):
    text = (EXAMPLES / "kfd-tracer.service").read_text()
    unit = tmp_path / "kfd-tracer.service"
    unit.write_text(text.replace("/opt/kfd-tracer/bin/kfd-tracer", KFD_TRACER))
    assert unit.name not in check("systemd-analyze", "verify", unit).stderr
    check("systemd-analyze", "security", "--offline=true", "--threshold=35", unit)


def node(path, host, scale):
    """A constructed recording that has not ended, with a stall that is still open."""
    route = {"src_gpu_id": 0, "dst_gpu_id": GPU1, "size_bytes": scale << 20, "trigger": "prefetch"}
    events = [
        records.Process(time_ns=0, pid=7, name='a"b\\\n{c}'),
        *faults(0, 100 * scale),
        records.MigrateStart(time_ns=5, pid=7, address=0, **route),
        *stall(10**9, (1 + scale) * 10**9),
        *(attrs.evolve(reset(n * 3600 * 10**9), sequence=n) for n in range(scale)),
        records.KernelLog(time_ns=10**9, text=MES_HANG),
        records.Process(time_ns=0, pid=8, job=f"job{scale}"),
        stall(9 * 10**9, 0, pid=8, gpu_id=GPU0)[0],
    ]
    settings = {"kfd": {"kinds": KINDS, "coverage": "all"}}
    one = header(host=host, start_unix_ns=10**18, settings=settings)
    return write_batches(path / f"{host}.msgpack", [Batch(events, header=one)])


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    """Prometheus scraping two tracers: a function for queries, and the tracers' ports."""
    folder, ports, port = tmp_path_factory.mktemp("prometheus"), [], free_port()
    program = need_program("prometheus")
    with contextlib.ExitStack() as stack:
        for host, scale in ("one", 1), ("two", 2):
            ports.append(free_port())
            arguments = "--from", node(folder, host, scale), "--follow", "--metrics", ports[-1]
            stack.enter_context(running_cli("record", *arguments))
        settings = yaml.safe_load((EXAMPLES / "prometheus.yml").read_text())
        settings["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
        settings["scrape_configs"][0]["static_configs"][0]["targets"] = [
            f"127.0.0.1:{each}" for each in ports
        ]
        (folder / "prometheus.yml").write_text(yaml.safe_dump(settings))
        shutil.copy(EXAMPLES / "alerts.yml", folder)
        options = [f"--web.listen-address=127.0.0.1:{port}", "--storage.tsdb.path=data"]
        options += ["--config.file=prometheus.yml", "--log.level=error"]
        stack.enter_context(running(program, *options, cwd=folder))

        def query(expression):
            page = get(port, f"/api/v1/query?query={urllib.parse.quote(expression)}")
            return page and [float(row["value"][1]) for row in json.loads(page)["data"]["result"]]

        wait_until(lambda: query("count(max by (host) (rate(kfd_resets_total[1m])))") == [2])
        wait_until(lambda: query("sum(kfd_resets_total)") == [3])
        yield query, ports, folder


def test_the_sums_over_two_tracers_are_those_of_report(prometheus):
    query, _, folder = prometheus
    processes = json.loads(cli("report", "--json", folder).stdout)["processes"]

    def reported(name):
        return sum(process[name] for process in processes if process["pid"] == 7)

    assert query("sum(kfd_stall_seconds_total)") == [3] == [reported("stalled_ns") / 1e9]
    assert query("sum(kfd_page_faults_total)") == [300] == [reported("faults")]
    assert query("sum(kfd_migrated_bytes_total)") == [3 << 20] == [reported("bytes_to_gpu")]
    assert query(r"""sum(kfd_stalls_total{job_id=`a"b\\n{c}`})""") == [2]


def test_a_stuck_job_sets_off_its_alert(prometheus):
    query = prometheus[0]
    firing = 'ALERTS{alertname="GpuJobStuck",alertstate="firing",job_id=~"job[12]"}'
    assert wait_until(lambda: len(query(firing)) == 2)


def test_promtool_has_no_complaint_about_a_page(prometheus):
    assert check("promtool", "check", "metrics", input=get(prometheus[1][0])).stderr == ""


def test_every_panel_of_the_dashboard_gets_data(prometheus):
    panels = json.loads((EXAMPLES / "dashboard.json").read_text())["panels"]
    assert panels
    for panel in panels:
        expression = re.sub(r"\$__\w+", "1m", panel["targets"][0]["expr"])
        assert prometheus[0](re.sub(r"\$\w+", ".*", expression)), panel["title"]
