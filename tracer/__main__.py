"""`python -m tracer` is `kfd-tracer`."""

from tracer.cli import main

main()
