"""The note that fault retry (XNACK) is off, which hides a cause of slowness from the driver.

Without it a GPU cannot wait for a page to be moved. Managed memory then stays on the host, where
every access is slow, and the driver has nothing to report.
"""

from collections.abc import Iterator, Sequence

from tracer.analysis import wording
from tracer.analysis.findings.facts import Facts, ProcessFacts
from tracer.analysis.processes import Machine
from tracer.analysis.report.results import Finding, HostReport
from tracer.host import chips

CAVEAT = (
    "But fault retry (XNACK) is off, so any managed memory stays on the host, where the GPU "
    "reaches it slowly and the driver reports nothing."
)


def notes(facts: Facts) -> Iterator[Finding]:
    """Yield the note for each host on which something shows that XNACK is off."""
    members: dict[Machine, list[ProcessFacts]] = {}
    for case in facts.processes:
        members.setdefault(case.life.machine, []).append(case)
    for machine, cases in members.items():
        found = _note(facts.hosts[machine], cases)
        if found:
            yield found


def _note(host: HostReport, cases: Sequence[ProcessFacts]) -> Finding | None:
    fault_counts = {case.process.faults for case in cases} - {None}
    if not host.gpus or fault_counts != {0}:
        return None
    descriptions = (case.life.description for case in cases if case.life.description)
    environments = [found.environment for found in descriptions if found.environment is not None]
    if all(chips.has_xnack(gpu) is False for gpu in host.gpus):
        evidence = f"{host.gpus[0].architecture} cannot retry a fault."
        advice = "Managed memory stays on the host here: give what the GPU uses most to hipMalloc."
    elif not any(map(chips.chooses_xnack, host.gpus)):
        if host.settings.get("amdgpu.noretry") != "1":
            return None
        evidence = "amdgpu.noretry is 1, which decides it for every process on this GPU."
        advice = "If the job uses managed memory, load amdgpu with noretry=0, or use hipMalloc."
    elif environments and all(_is_off(found, host) for found in environments):
        evidence = "No process was started with HSA_XNACK=1."
        advice = "If the job uses managed memory, run it with HSA_XNACK=1, or use hipMalloc."
    else:
        return None
    title = "Fault retry (XNACK) is off, so no page fault can be seen"
    return wording.note("xnack-off", title, evidence, advice)


def _is_off(environment: dict[str, str], host: HostReport) -> bool:
    """Return whether a process that may choose runs without XNACK."""
    if "HSA_XNACK" in environment:
        return environment["HSA_XNACK"] != "1"
    return host.settings.get("amdgpu.noretry") != "0"  # which turns it on by default
