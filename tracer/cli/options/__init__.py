"""Groups of options that several commands share. `tracer.cli.declare` says how they are written.

A group for `record`, `tail` or `top` has a `configure` method, which adds to the `Plan`.
"""
