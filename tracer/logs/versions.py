"""Versions and driver parameters: their names among a host's settings, and the boot lines.

A `HostSettings` record holds versions beside the sysctls, under names that begin with "version."
or "firmware.". The kernel's boot lines give some of the same facts, and get the same names.
"""

from collections.abc import Mapping

MAX_PARAMETERS = 256

KERNEL, DRM, RUNTIME = "version.kernel", "version.drm", "version.runtime"
PACKAGE = "amdgpu.version"  # only AMD's own packages have it
FIRMWARE = "firmware."
VERSION_PREFIXES = ("version.", FIRMWARE)

_FROM_BOOT_LINES = {
    "kernel": KERNEL,
    "package": PACKAGE,
    "drm": DRM,
    "smu": f"{FIRMWARE}SMU",
    "mes": f"{FIRMWARE}MES",
}
_MODULES = ("amdgpu.", "ttm.", "amdttm.")

# Each default of amdgpu's parameters as sysfs spells it, from amdgpu_drv.c in Linux 6.1, 6.12 and
# 7.3. A parameter whose default differs between those is listed under each.
_PARAMETERS_BY_DEFAULT = {
    "-1": """abmlevel agp aspm audio backlight bad_page_threshold bapm cik_support compute_multipipe
        damageclips dc discovery dpm enforce_isolation force_asic_type fw_load_type gpu_recovery
        gttsize hws_max_conc_proc lbpw mcbp modeset moverate msi mtype_local noretry num_kcq
        pcie_gen2 ptl ras_enable rebar reset_method runpm seamless sg_display si_support
        smu_pptable_id tmz user_queue vm_block_size vm_fragment_size vm_size vm_update_mode
        vramlimit wbrf""",
    "0": """abmlevel cik_support dcdebugmask debug_largebar debug_mask deep_color disp_priority
        emu_mode exp_hw_support forcelongtraining freesync_video halt_if_hws_hang hw_i2c ignore_crat
        job_hang_limit mcbp mes mes_kiq mes_log_enable mtype_local no_queue_eviction_on_vm_fault
        pcie_gen_cap pcie_lane_cap sched_policy send_sigterm si_support smu_memory_pool_size
        umsch_mm vcnfw_log vis_vramlimit vm_debug vm_fault_stop vramlimit""",
    "1": "async_gfx_ring cik_support cwsr_enable si_support uni_mes use_xgmi_p2p",
    "2": "dcfeaturemask sched_hw_submission",
    "9": "svm_default_granularity",
    "32": "sched_jobs sdma_phase_quantum",
    "4096": "max_num_of_queues_per_device",
    "9000": "queue_preemption_timeout_ms",
    "N": "debug_evictions enforce_isolation hws_gws_support no_system_mem_limit",
    "Y": "pcie_p2p",
    "": "lockup_timeout",
    "(null)": "disable_cu virtual_display",
    "0xfff7bfff": "ppfeaturemask",
    str(2**32 - 1): "gartsize ip_block_mask pg_mask ras_mask",
    str(2**32 - 2): "user_partt_mode",
    str(2**64 - 1): "cg_mask",
}
_DEFAULTS = {
    (f"amdgpu.{name}", default)
    for default, names in _PARAMETERS_BY_DEFAULT.items()
    for name in names.split()
}
PARAMETERS = tuple(sorted({name for name, _ in _DEFAULTS}))


def changed_parameters(settings: Mapping[str, str]) -> dict[str, str]:
    """Return those of a host's settings that are amdgpu parameters with other than the default."""
    return {
        name: value
        for name, value in settings.items()
        if name in PARAMETERS and (name, value) not in _DEFAULTS
    }


class BootFacts:
    """What the boot lines said: the `versions`, and the driver's `parameters` that were set."""

    def __init__(self) -> None:
        self.versions: dict[str, str] = {}
        self.parameters: dict[str, str] = {}

    def add(self, fields: dict[str, str]) -> None:
        """Take in the groups of one boot line."""
        for field, name in _FROM_BOOT_LINES.items():
            if field in fields:
                self.versions[name] = fields[field]
        for word in fields.get("command_line", "").split():
            name, _, value = word.partition("=")
            is_changed = name.startswith(_MODULES) and (name, value) not in _DEFAULTS
            if is_changed and len(self.parameters) < MAX_PARAMETERS:
                self.parameters[name] = value or "1"
