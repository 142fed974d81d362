"""The host: its processes, its memory management and its kernel log."""
