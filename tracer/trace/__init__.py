"""One nursery: its sources, its channels, its target, and how they start and stop."""
