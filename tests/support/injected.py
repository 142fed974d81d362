"""What each event that the VM rig injects must decode to, worked out from its arguments alone."""

GPU_IDS = (53912, 10006)
_MIGRATE = ["prefetch", "pagefault_gpu", "pagefault_cpu", "ttm_eviction"]
_EVICT = ["svm", "userptr", "ttm", "suspend", "criu_checkpoint", "criu_restore"]
_UNMAP = ["mmu_notify", "mmu_notify_migrate", "unmap_from_cpu"]
_REASONS = {0x10: ["SPL"], 0x10000000A: ["PPT1", "PPT3", "TEMP_GPU"]}


def expected(event, given, gpu_id):
    """The record's JSON fields, but for its time and what the driver counts for itself."""
    pid, address = {"pid": given.get("pid")}, {"address": given.get("addr", 0) * 4096}
    size, on_gpu = {"size_bytes": given.get("size", 0) * 4096}, {"gpu_id": gpu_id}
    trigger = given.get("trigger", 0)
    if event.startswith("migrate"):
        source = given.get("from", 0)
        route = {"src_gpu_id": source, "dst_gpu_id": given.get("to", 0 if source else gpu_id)}
        fields = pid | address | size | route | {"trigger": _MIGRATE[trigger]}
        if event == "migrate_end":
            return {"kind": event, **fields, "error": None}
        places = {f"{name}_gpu_id": given[name] for name in ("prefetch", "preferred")}
        return {"kind": event, **fields} | {
            k: None if v == 2**32 - 1 else v for k, v in places.items()
        }
    kind, fields = {
        "fault_start": (
            "fault_start",
            pid | address | {"access": ["read", "write"][given.get("write", 0)]},
        ),
        "fault_end": (
            "fault_end",
            pid | address | {"resolution": ["updated", "migrated"][given.get("migrated", 0)]},
        ),
        "evict": ("queue_evict", pid | {"trigger": _EVICT[trigger]}),
        "restore": ("queue_restore", pid | {"rescheduled": False}),
        "rescheduled": ("queue_restore", pid | {"rescheduled": True}),
        "unmap": ("unmap", pid | address | size | {"trigger": _UNMAP[trigger % 3]}),
        "vmfault": ("vm_fault", {"tid": given.get("tid", given.get("pid"))}),
        "thermal": ("throttle", {"reasons": _REASONS.get(given.get("mask"))}),
        "pre_reset": ("reset_start", {}),
        "post_reset": ("reset_end", {"cause": None}),
    }[event]
    return {"kind": kind, **on_gpu, **fields}
