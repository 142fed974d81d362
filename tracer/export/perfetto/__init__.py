"""Perfetto's protobuf trace: `packets` spells it, `tracks` lays it out, `timeline` draws."""
