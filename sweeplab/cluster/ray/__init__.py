"""All that knows Ray. The backends are `direct` and `allocated`.

A `host` runs on each node. It starts a Ray `node`, unless the cluster is the user's, and on the first one the
`driver`. That hands Tune one Tune trial for each of our workers, whose `actor` starts the `worker` as a process.
"""

RAY = "+ray"  # In place of a stage's name, which this cannot be, for the host's log and SLURM job.
SCRATCH = "tune"  # Tune's own folder, in the submission's.
