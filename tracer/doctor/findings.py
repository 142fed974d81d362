"""What `doctor` finds. The fields are those of `doctor --json`."""

from typing import Literal

import attrs


@attrs.frozen
class Check:
    """A "gap" is something that cannot be seen and has a remedy. A "note" needs none."""

    id: str
    status: Literal["ok", "note", "gap"]
    detail: str
    remedy: str | None = None


@attrs.frozen
class Examination:
    """`can_see` says in short what the checks come to."""

    can_see: dict[str, bool]
    checks: list[Check]
