"""Which cause a kernel stack shows.

A cause is a mechanism, so each row lists the functions that do the work, and not only the
entry points that have been seen to lead there. The first row that matches wins, because one
mechanism runs inside another: a neighbour may be reclaiming memory inside its own madvise.
"""

import functools
import re

_ROWS = (
    ("suspend", "kfd_suspend_all_processes kgd2kfd_suspend kgd2kfd_suspend_process"),
    ("exit", "exit_mmap __mmu_notifier_release oom_reaper __oom_reap_task_mm"),
    (
        "compaction",
        "compact_zone compact_node kcompactd try_to_compact_pages sysctl_compaction_handler "
        "alloc_contig_range alloc_contig_range_noprof",
    ),
    (
        "reclaim",
        "shrink_node shrink_lruvec evict_folios kswapd balance_pgdat node_reclaim "
        "do_try_to_free_pages try_to_free_pages try_to_free_mem_cgroup_pages",
    ),
    ("khugepaged", "khugepaged"),
    ("ksm", "ksm_scan_thread ksm_do_scan try_to_merge_one_page"),
    (
        "numa_balancing",
        "task_numa_work do_numa_page do_huge_pmd_numa_page migrate_misplaced_page "
        "migrate_misplaced_folio",
    ),
    ("writeback", "folio_clear_dirty_for_io clear_page_dirty_for_io folio_mkclean page_mkclean"),
    ("fork", "copy_page_range dup_mmap dup_mm copy_process"),
    ("copy_on_write", "do_wp_page wp_page_copy do_huge_pmd_wp_page hugetlb_wp"),
    (
        "move_pages",
        "kernel_move_pages do_pages_move do_migrate_pages do_mbind sys_move_pages "
        "sys_migrate_pages sys_mbind",
    ),
    ("madvise", "do_madvise sys_madvise sys_process_madvise"),
    ("mprotect", "do_mprotect_pkey mprotect_fixup"),
    ("mremap", "sys_mremap move_vma"),
    ("brk", "sys_brk"),
    (
        "munmap",
        "sys_munmap __vm_munmap do_munmap do_vmi_munmap do_vmi_align_munmap do_mas_munmap "
        "do_mas_align_munmap unmap_region vms_clear_ptes vms_complete_munmap_vmas",
    ),
    # These also serve madvise, so they come after it.
    ("reclaim", "shrink_folio_list shrink_page_list"),
    ("khugepaged", "collapse_huge_page"),
)
_FUNCTIONS = tuple((cause, frozenset(functions.split())) for cause, functions in _ROWS)

# Where frames have no names, a kernel thread still tells its job.
_THREADS = (
    ("kcompactd", "compaction"),
    ("kswapd", "reclaim"),
    ("khugepaged", "khugepaged"),
    ("ksmd", "ksm"),
)
_RESTORE_WORKERS = frozenset({"amdgpu_amdkfd_restore_userptr_worker", "svm_range_restore_work"})
_EVICTS_VRAM = frozenset(
    {"amdgpu_bo_move", "ttm_bo_evict", "ttm_mem_evict_first", "ttm_bo_evict_first"}
    | {"ttm_bo_evict_cb", "ttm_bo_swapout", "ttm_bo_swapout_cb"}
)
_SYSTEM_CALL = re.compile(r"^__(?:x64|ia32|do|se)_sys_")


@functools.lru_cache(maxsize=1024)
def functions_in(stack: tuple[str, ...]) -> frozenset[str]:
    """Return a stack's functions, without a compiler's suffixes such as ".isra.0".

    A system call's several wrappers all become "sys_NAME".
    """
    return frozenset(_SYSTEM_CALL.sub("sys_", frame.partition(".")[0]) for frame in stack)


def classify(stack: tuple[str, ...]) -> str:
    """Return the cause that the stack of an invalidation shows, which may be "unknown"."""
    present = functions_in(stack)
    for cause, functions in _FUNCTIONS:
        if not present.isdisjoint(functions):
            return cause
    if "migrate_pages" in present and any(name.startswith("sys_") for name in present):
        return "move_pages"
    return "unknown"


def classify_thread(name: str) -> str:
    """Return the cause that a kernel thread of this name stands for."""
    return next((cause for prefix, cause in _THREADS if name.startswith(prefix)), "unknown")


def classify_waiter(stack: tuple[str, ...]) -> str:
    """Return why a task waits for a process's buffers to be given up, which evicts it."""
    present = functions_in(stack)
    if "amdgpu_flush" in present:
        return "descriptor_close"
    if not present.isdisjoint(_EVICTS_VRAM):
        return "vram"
    return "unknown"


def is_restore(stack: tuple[str, ...]) -> bool:
    """Whether the task is the driver's worker, bringing pages back after an earlier change."""
    return not functions_in(stack).isdisjoint(_RESTORE_WORKERS)
