"""How every view spells a step, a request or a range."""

from collections.abc import Mapping
from typing import Any

from tracer.analysis.wording import shorten

_MAX_NAME_LENGTH = 120
_MAX_VALUES = 4
_MAX_VALUE_LENGTH = 40


def spell_mark(name: str, values: Mapping[str, Any]) -> str:
    """Return a mark as "step 7" if it has only a number, and otherwise as "request id=a1 n=3"."""
    if list(values) == ["number"]:
        words = [str(values["number"])]
    else:
        words = [f"{key}={value}" for key, value in values.items()]
    shown = [shorten(word, _MAX_VALUE_LENGTH) for word in words[:_MAX_VALUES]]
    return " ".join([shorten(name, _MAX_NAME_LENGTH), *shown])
