import os

# These install gigabytes, so only `nox -s frameworks` runs them.
collect_ignore = [] if os.environ.get("KFD_TRACER_FRAMEWORKS") == "1" else ["frameworks"]
