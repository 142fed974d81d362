"""For each kind of incident: what it means, how sure that is, and what to try.

docs/logs.md gives the source of every remedy. Where no cause is established, the text says so.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from tracer.analysis.report.results import Versions
from tracer.analysis.totals.incident_context import Context
from tracer.logs.faults import COMMAND_PROCESSOR, COPY_ENGINE, SHADER
from tracer.logs.incident import HARMLESS_ERRORS, Incident


class Advice(NamedTuple):
    """`meaning` joins a finding's evidence. In `remedy`, "{gpus}" stands for the GPUs' names."""

    meaning: str
    remedy: str


class Situation(NamedTuple):
    """An incident, the failure that it followed from if any, and what else is known."""

    incident: Incident
    origin: Incident | None
    context: Context
    versions: Versions


_FIND_THE_KERNEL = (
    "To find the kernel, record with kfd-tracer record --runtime, or run with "
    "AMD_SERIALIZE_KERNEL=3 AMD_LOG_LEVEL=3: the last one launched is the culprit."
)
_UPDATE = "Update the kernel and linux-firmware (or amdgpu-dkms)"
_REPORT = "If it stays, send AMD the output of kfd-tracer report --share."
_GET_THE_LOG = (
    "The kernel log says more. On that machine, run: sudo journalctl -k -b | kfd-tracer report - "
    "(with -b -1 if it has rebooted since)."
)
_REPLACE_MES = (
    "This host has MES firmware 0x83, which is reported to cause this on gfx1151 and was "
    "withdrawn. Install another version of linux-firmware (or amdgpu-dkms-firmware), and reboot."
)
_RESTART = "Jobs that were on the GPU have to be restarted."
_TAKE_OUT = (
    "Take {gpus} out of service, read its error counts with amd-smi metric --ecc, and have its "
    "hardware checked by the vendor."
)
_ENDLESS = "If it never ends, look for an endless loop in the shader."
_LAST_PATIENT_KERNEL = (6, 12)  # that we know to allow compute work 60 s
_SDMA_REGRESSION_KERNEL = (6, 18)


def advise(situation: Situation) -> Advice:
    """Return what an incident means and what to try."""
    incident = situation.incident
    if incident.id in _FIXED:
        return _FIXED[incident.id]
    return _RULES[incident.id](situation)


def _kernel_release(versions: Versions) -> tuple[int, int] | None:
    found = re.match(r"(\d{1,3})\.(\d{1,3})", versions.kernel or "")
    return (int(found[1]), int(found[2])) if found else None


def _time_limit_remedy(situation: Situation) -> str:
    """Suggest a limit of 60 s only to those who may have a shorter one."""
    limit = situation.versions.parameters.get("amdgpu.lockup_timeout")
    release = _kernel_release(situation.versions)
    is_compute = (situation.incident.cause or "").startswith("comp")
    if limit is not None:
        way = f"raise amdgpu.lockup_timeout, which is {limit} (in ms)"
    elif is_compute and release is not None and release <= _LAST_PATIENT_KERNEL:
        way = "boot with amdgpu.lockup_timeout (in ms) above this kernel's 60 s for compute work"
    else:
        way = (
            "boot with amdgpu.lockup_timeout=60000 (in ms): Linux 7.3 allows compute work 2 s, "
            "where 6.12 allowed 60 s"
        )
    return f"If the work is merely long, split it, or {way}. {_ENDLESS}"


def _vm_fault(situation: Situation) -> Advice:
    incident, context = situation.incident, situation.context
    fault = incident.fault
    if fault.gpu_is_gone:
        return Advice(
            "The fault's status reads as all ones: the GPU had stopped answering on the bus.",
            _LOST.remedy,
        )
    if context.unmaps and context.unmaps.last.trigger == "unmap_from_cpu":
        return Advice(
            "So the job likely freed the memory while the GPU was still using it.",
            f"Wait for the GPU before freeing a buffer. {_FIND_THE_KERNEL}",
        )
    if context.unmaps and fault.unit == COPY_ENGINE:
        return Advice(
            "So the host likely moved the memory in the middle of a copy, which the driver or the "
            "runtime should have survived. It is not the job's fault.",
            f"Run with HSA_XNACK=0, or copy from pinned memory (hipHostMalloc). {_REPORT}",
        )
    if fault.vmid == 0:
        return Advice(
            "It was in the driver's own address space (vmid 0), so suspect the driver or firmware, "
            "and not a job.",
            f"{_UPDATE}. {_REPORT}",
        )
    if fault.suspect == "driver":
        return _walker_error(fault.unit, situation.versions)
    if fault.suspect == "job":
        return Advice(
            "A kernel of the job likely ran past a buffer, or used one that was freed.",
            f"{_FIND_THE_KERNEL} If it is a library's, check that the library was built for this "
            "GPU, and unset HSA_OVERRIDE_GFX_VERSION.",
        )
    if not any(witness.channel in ("kernel", "file") for witness in incident.witnesses):
        return Advice(
            "The cause is not established: only the kernel log says which part of the "
            "GPU made the access.",
            f"{_GET_THE_LOG} {_FIND_THE_KERNEL}",
        )
    why = "the log does not say which part of the GPU made the access"
    if fault.unit == SHADER and fault.walker_error:
        why = "a shader made the access, but the GPU also failed to read its own page tables"
    elif fault.client:
        why = f"both the job and the driver can make {fault.client} do this"
    return Advice(
        f"The cause is not established: {why}.",
        f"Rule out the job first. {_FIND_THE_KERNEL} If no one kernel is to blame: "
        f"{_UPDATE[0].lower()}{_UPDATE[1:]}. {_REPORT}",
    )


def _walker_error(unit: str | None, versions: Versions) -> Advice:
    meaning = (
        f"It was {unit} that faulted, with a walker error: the GPU could not read its own page "
        "tables. Suspect the firmware or the driver, and not the job's kernels."
    )
    if unit == COMMAND_PROCESSOR and _has_bad_mes(versions):
        return Advice(meaning, _REPLACE_MES)
    release = _kernel_release(versions)
    if unit != COMMAND_PROCESSOR and release is not None and release < _SDMA_REGRESSION_KERNEL:
        return Advice(meaning, f"{_UPDATE}. {_REPORT}")
    if unit == COMMAND_PROCESSOR:
        known = "MES firmware 0x83 is reported to do this, where 0x80 did not"
    else:
        known = "it is reported as a regression from Linux 6.18"
    return Advice(meaning, f"{_UPDATE}, or go back to the last that worked: {known}. {_REPORT}")


def _scheduler_hang(situation: Situation) -> Advice:
    origin = situation.origin
    if origin is not None:
        return Advice(
            "The scheduler is the firmware that starts and stops the GPU's queues. It should "
            "survive what came before, but that is likely what set it off.",
            f"Deal with the earlier failure first. {_scheduler_remedy(situation)}",
        )
    return Advice(
        "The scheduler is the firmware that starts and stops the GPU's queues. An ordinary "
        "request can hang it, so this is not the job's fault.",
        _scheduler_remedy(situation),
    )


def _has_bad_mes(versions: Versions) -> bool:
    return "0x83" in versions.firmware.get("MES", "").split(", ")


def _scheduler_remedy(situation: Situation) -> str:
    is_mes = "MES" in (situation.incident.cause or "")
    if is_mes and _has_bad_mes(situation.versions):
        return _REPLACE_MES
    if is_mes and situation.versions.parameters.get("amdgpu.cwsr_enable") != "0":
        return f"{_UPDATE}. Until then, booting with amdgpu.cwsr_enable=0 is reported to help."
    return f"No remedy is confirmed. {_UPDATE}. {_REPORT}"


def _gpu_reset(situation: Situation) -> Advice:
    incident, origin = situation.incident, situation.origin
    cause = incident.cause or ""
    meaning = "The contents of its memory were lost." if "vram_lost" in incident.facts else ""
    if origin is not None:
        remedy = (
            "A reset is how the driver tries to recover, so fix the failure that came before it."
        )
    elif "MES" in cause or "HWS" in cause:
        meaning += " The GPU's scheduler never answered the driver, which is not the job's fault."
        remedy = _scheduler_remedy(situation)
    elif "RAS" in cause or "ECC" in cause:
        meaning += " The hardware reported an error that it could not correct."
        remedy = _TAKE_OUT
    elif "job hang" in cause:
        meaning += " Work on the GPU ran past the driver's time limit."
        remedy = _time_limit_remedy(situation)
    elif "user trigger" in cause:
        remedy = "Somebody asked for this reset, as with amd-smi reset."
    elif any(witness.channel in ("kernel", "file") for witness in incident.witnesses):
        meaning += " The cause is not established: no failure that we know comes before it."
        remedy = "Look at the kernel log's lines before it, and at GPUs linked to it by XGMI."
    else:
        meaning += " The cause is not established."
        remedy = _GET_THE_LOG
    return Advice(meaning.strip(), f"{remedy} {_RESTART}")


def _ring_timeout(situation: Situation) -> Advice:
    if situation.origin is not None:
        return Advice(
            "Work that has faulted, or whose scheduler hangs, never finishes. The process that is "
            "named may be a bystander.",
            "Fix the first failure: raising amdgpu.lockup_timeout will not help.",
        )
    return Advice(
        "Work that went through the kernel (graphics, Vulkan or a copy) ran past the driver's time "
        "limit. Why is not established, and the process that is named may be a bystander.",
        _time_limit_remedy(situation),
    )


_LOST = Advice(
    "That is usually power, heat, or the card's seat or riser.",
    "Power the machine off and on, and check the power cables, cooling and slot of {gpus}.",
)


def _hardware_error(situation: Situation) -> Advice:
    cause = situation.incident.cause
    if cause in HARMLESS_ERRORS:
        return Advice(
            "No job's data was harmed.",
            "Nothing is needed unless they grow frequent: watch {gpus} with amd-smi metric --ecc.",
        )
    if cause in ("lost", "link"):
        return _LOST
    if cause == "overheated":
        return Advice(
            "At this temperature the driver shuts the machine down.",
            "Check the fans of {gpus}, and the air that reaches it, before running more jobs.",
        )
    return Advice("Results of jobs that were on it cannot be trusted.", _TAKE_OUT)


def _throttled(situation: Situation) -> Advice:
    incident = situation.incident
    reasons = [reason.upper() for reason in incident.reasons]
    hot = [reason for reason in reasons if reason.startswith(("TEMP_", "VRHOT", "PROCHOT"))]
    remedies = []
    if hot or "hot" in incident.facts:
        remedies.append("It is too hot: check the cooling of {gpus}, and the air that reaches it.")
    if len(hot) < len(reasons):
        remedies.append("It met a power or current limit: see amd-smi static --limit.")
    meaning = "The driver gave no reason."
    if reasons:
        meaning = f"Reasons: {', '.join(list(incident.reasons)[:12])}."
    return Advice(
        f"{meaning} The driver reports at most about one a minute.",
        " ".join(remedies) or "Watch the temperature and power of {gpus} with amd-smi monitor.",
    )


def _queue_error(situation: Situation) -> Advice:
    if "OUT_OF_RESOURCES" in (situation.incident.cause or ""):
        return Advice(
            "A kernel needed scratch memory or registers that the GPU did not have free.",
            "Leave more of the GPU's memory free, as with a smaller batch or model.",
        )
    return Advice(
        "A kernel trapped, or was not valid for this GPU.",
        f"{_FIND_THE_KERNEL} Check that it was built for this GPU, and unset "
        "HSA_OVERRIDE_GFX_VERSION.",
    )


_RULES: dict[str, Callable[[Situation], Advice]] = {
    "vm-fault": _vm_fault,
    "scheduler-hang": _scheduler_hang,
    "gpu-reset": _gpu_reset,
    "ring-timeout": _ring_timeout,
    "hardware-error": _hardware_error,
    "throttled": _throttled,
    "queue-error": _queue_error,
}
_FIXED = {
    "smu-hang": Advice(
        "That firmware controls the GPU's clocks and power. It is not the job's fault.",
        f"Power the machine off and on, since {{gpus}} may not survive a mere reboot. {_UPDATE}.",
    ),
    "svm-limit": Advice(
        "With XNACK off, host memory that a GPU uses must stay in RAM, and the driver limits how "
        "much may. Loading a model then hangs or crashes.",
        "Load the model without mmap (llama.cpp: --no-mmap), and stop other models on this host.",
    ),
    "runlist-oversubscribed": Advice(
        "There are more queues than the GPU has slots for, so each runs only part of the time.",
        "Run fewer processes on each GPU, or give each fewer queues with GPU_MAX_HW_QUEUES=1.",
    ),
    "slow-restore": Advice(
        "The driver stops a process's GPU work whenever the host moves its memory, and these "
        "restarts are slow or keep failing. The log does not say what moves the memory.",
        "To see the stalls and their cause, run the job with sudo kfd-tracer record -- COMMAND.",
    ),
    "queue-buffer-freed": Advice(
        "They are never restarted. That is harmless in a process that was exiting, and is the hang "
        "in one that lived on.",
        "If a job hung then, look for code that unmaps memory of the ROCm runtime's, or update "
        "ROCm. If a process exited then, ignore this.",
    ),
    "oom-kill": Advice(
        "Memory that a GPU uses cannot be swapped out, and on an APU all of it is the host's.",
        "Use less host memory, or raise the limit of the job's container or allocation.",
    ),
    "driver-crash": Advice(
        "Nothing that a job does should be able to cause this, so it is a bug in the driver.",
        f"Reboot, since the kernel cannot be trusted after it. {_UPDATE}. {_REPORT}",
    ),
    "hung-task": Advice(
        "It was waiting for the GPU, or for a lock in the driver. The cause is not established.",
        f"Such a process cannot be killed, so reboot if it is still stuck. {_UPDATE}. {_REPORT}",
    ),
}
