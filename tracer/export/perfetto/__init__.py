"""Perfetto's protobuf trace.

`timeline` takes the batches, and has `slices` and `counters` draw them. `shapes` says what each
kind of record is called, and `tracks` where it stands. `packets` and `wire` spell the bytes.
"""
