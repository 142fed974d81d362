"""Groups of options that several commands share. See `tracer.cli.plan`."""
