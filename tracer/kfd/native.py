"""The optional C part: a faster decoder and pairer, and the pump. `MODULE` is None without it."""

import importlib
import os
from typing import Any


def load(name: str) -> Any:
    """Import one of our C modules. Return None if it is not built, or has been switched off."""
    if os.environ.get("KFD_TRACER_NO_NATIVE") == "1":
        return None
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


MODULE = load("tracer.kfd._native")

MISSING = (
    "the C part is not built, so decoding and pairing are many times slower and storms lose more: "
    "install gcc and Python's headers, then install kfd-tracer again"
)
