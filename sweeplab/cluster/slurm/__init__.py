"""All that knows SLURM. `arrays` is the backend."""
