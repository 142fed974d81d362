"""What there is to count on this machine, block by block."""

import attrs

from tracer.perf import events, pmus, syscall


@attrs.frozen(kw_only=True)
class Block:
    """One of the kernel's PMUs. `counters` are names that `CounterSet` and -e take.

    `limit` is how many can run at once, and None where there is none or the kernel does not say.
    A `machine_wide` block counts for a device or a package, whichever process causes the work.
    `terms` may be given by hand, as in `name/term=1/`.
    """

    name: str
    counters: tuple[str, ...]
    terms: tuple[str, ...] = ()
    limit: int | None = None
    machine_wide: bool = False


def _exists(name: str) -> bool:
    """Whether this processor has a generic event, which only opening it can tell."""
    event = events.built_in(name)
    return event is not None and syscall.can_open(event, syscall.Mode())


def list_blocks() -> list[Block]:
    """List the software events, the hardware events that open here, and each PMU in sysfs."""
    blocks = [Block(name="software", counters=tuple(events.software_names()))]
    hardware = tuple(filter(_exists, events.hardware_names()))
    if hardware:
        blocks.append(Block(name="hardware", counters=hardware))
    for pmu in map(pmus.Pmu, pmus.pmu_names()):
        # The probes need a place in a program, which no name can give.
        if (pmu.events or pmu.terms) and pmu.name not in ("software", "kprobe", "uprobe"):
            blocks.append(
                Block(
                    name=pmu.name,
                    counters=tuple(f"{pmu.name}/{event}/" for event in pmu.events),
                    terms=tuple(pmu.terms),
                    limit=pmus.limit(pmu.name),
                    machine_wide=pmu.machine_wide,
                )
            )
    return blocks
