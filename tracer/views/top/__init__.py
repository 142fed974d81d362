"""The live table that `kfd-tracer top` shows."""
