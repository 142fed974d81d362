"""The line that `kfd-tracer tail` prints for each record."""
