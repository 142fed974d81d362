"""The checks behind `kfd-tracer doctor`: what can be seen here, and how to see more."""
