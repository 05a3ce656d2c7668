"""The worker, the launching of ranks, and the backends that place workers."""
