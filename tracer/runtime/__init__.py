"""The ROCm runtime inside a job: its code objects, and the GPU's counters for each kernel.

`sources.Runtime` records them. See docs/runtime.md.
"""

from tracer import lazy
from tracer.runtime.attach import list_code_objects
from tracer.runtime.blocks import CounterBlock, list_counter_blocks
from tracer.runtime.profile import Profile
from tracer.runtime.registry import CodeObjects, Listener, Location

__all__ = [
    "CodeObjects",
    "CounterBlock",
    "Listener",
    "Location",
    "Profile",
    "list_code_objects",
    "list_counter_blocks",
]
lazy.list_public_names(__name__)
