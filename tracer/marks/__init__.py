"""How `tracer.mark` gets a job's steps and requests to the tracer.

Each process that makes marks has a ring in shared memory for each tracer that watches it. So a
mark costs no system call that could wait, and what a killed process wrote is still there.

    job.py      runs in the job: `mark`, and finding the tracers
    ring.py     the ring's layout, its writer and its reader
    address.py  the names of the sockets over which rings are handed to a tracer
    pairing.py  runs in the tracer: turns a ring's entries into `Mark` records
"""
