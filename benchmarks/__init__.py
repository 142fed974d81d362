"""Speed and memory, as ratios in one run. docs/performance.md has the figures and the method."""
