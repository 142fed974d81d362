"""Recordings: writing them, and reading them and text logs back. docs/format.md is the format."""
