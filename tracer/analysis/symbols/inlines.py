"""The calls that a compiler inlined at an address, from a compilation unit's DWARF tree."""

from collections.abc import Iterator
from typing import Any

# pyelftools takes about a second for each megabyte of the tree.
MAX_UNIT_BYTES = 4 << 20

_CODE_TAGS = ("DW_TAG_subprogram", "DW_TAG_inlined_subroutine", "DW_TAG_lexical_block")


def calls_at(unit: Any, address: int) -> list[tuple[int, int]]:
    """Return the file's number and the line of each inlined call, the innermost first."""
    if unit.size > MAX_UNIT_BYTES:
        return []
    scopes = [scope.attributes for scope in _scopes(unit.get_top_DIE(), address)]
    return [
        (scope["DW_AT_call_file"].value, scope["DW_AT_call_line"].value)
        for scope in reversed(scopes)
        if "DW_AT_call_file" in scope and "DW_AT_call_line" in scope
    ]


def _scopes(parent: Any, address: int) -> list[Any]:
    """Return the nested functions and blocks that hold an address, the outermost first."""
    for child in parent.iter_children():
        if child.tag == "DW_TAG_namespace":
            found = _scopes(child, address)
            if found:
                return found
        elif child.tag in _CODE_TAGS and any(low <= address < high for low, high in _ranges(child)):
            return [child, *_scopes(child, address)]
    return []


def _ranges(scope: Any) -> Iterator[tuple[int, int]]:
    attributes = scope.attributes
    if "DW_AT_low_pc" in attributes and "DW_AT_high_pc" in attributes:
        low, high = attributes["DW_AT_low_pc"].value, attributes["DW_AT_high_pc"]
        is_address = high.form.startswith("DW_FORM_addr")  # and otherwise it is a length
        yield low, high.value if is_address else low + high.value
    elif "DW_AT_ranges" in attributes:
        unit_start = scope.cu.get_top_DIE().attributes.get("DW_AT_low_pc")
        base = unit_start.value if unit_start else 0
        lists = scope.dwarfinfo.range_lists()
        for entry in lists.get_range_list_at_offset(attributes["DW_AT_ranges"].value, scope.cu):
            if hasattr(entry, "base_address"):
                base = entry.base_address
            else:
                shift = 0 if entry.is_absolute else base
                yield entry.begin_offset + shift, entry.end_offset + shift
