"""The KFD driver: its GPUs, its event descriptors, their lines, and the spans that they make."""
