"""Kernel probes that name whoever stopped a process's queues. See docs/causes.md.

When the driver stops the queues, the task that made it do so is the one that is running. So a
probe in the driver sees the culprit and its stacks. The modules, in the order of the data:

    probe_set    chooses the probes, with `attach`, `definitions`, `btf` and `refusals`
    hits         decodes their rings
    evictions    turns hits into one eviction for each stall, with `mechanisms`
    victims      joins those to the driver's own events
    culprits     describes the task, with `task_names`, `user_stacks` and `python_frames`

`driver_loss` uses other probes, which only count, to tell how many events the driver dropped.
"""
