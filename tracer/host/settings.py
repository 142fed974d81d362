"""The sysctls, driver parameters and versions that bear on stalls, faults and hangs."""

import re

from tracer.host import procfs
from tracer.host.versions import read_versions

_SYSCTLS = (
    "kernel.numa_balancing",
    "vm.compact_unevictable_allowed",
    "vm.compaction_proactiveness",
    "vm.swappiness",
    "vm.zone_reclaim_mode",
    "vm.min_free_kbytes",
    "vm.watermark_boost_factor",
    "vm.watermark_scale_factor",
    "vm.max_map_count",
    "vm.nr_hugepages",
)
_MEMORY = (
    "transparent_hugepage.enabled",
    "transparent_hugepage.defrag",
    "transparent_hugepage.khugepaged.defrag",
    "ksm.run",
)
_AMDGPU = (
    "noretry",
    "sched_policy",
    "mes",
    "cwsr_enable",
    "hws_max_conc_proc",
    "gpu_recovery",
    "lockup_timeout",
    "queue_preemption_timeout_ms",
    "no_queue_eviction_on_vm_fault",
    "debug_evictions",
    "no_system_mem_limit",
    "svm_default_granularity",
    "vm_fragment_size",
    "vm_update_mode",
    "gttsize",
    "vramlimit",
    "mtype_local",
)
_PATHS = {
    **{name: "/proc/sys/" + name.replace(".", "/") for name in _SYSCTLS},
    **{name: "/sys/kernel/mm/" + name.replace(".", "/") for name in _MEMORY},
    **{f"amdgpu.{name}": f"/sys/module/amdgpu/parameters/{name}" for name in _AMDGPU},
    "amdgpu.version": "/sys/module/amdgpu/version",  # only AMD's own packages have it
    "ttm.pages_limit": "/sys/module/ttm/parameters/pages_limit",
    "amdttm.pages_limit": "/sys/module/amdttm/parameters/pages_limit",  # its name in AMD's packages
}
_CHOSEN = re.compile(r"\[(.*)\]")  # as in "always [madvise] never"


def read_settings(root: str = "") -> dict[str, str]:
    """Return the settings that this machine has and lets us read, as text.

    Besides those above, they are the firmware's versions and every changed amdgpu parameter.
    """
    found = read_versions(root)
    for name, path in _PATHS.items():
        text = procfs.read_text(root + path)
        if text is not None:
            chosen = _CHOSEN.search(text)
            found[name] = chosen[1] if chosen else text
    return found
