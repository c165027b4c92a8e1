"""The machinery of a study: its settings, steps, runner, models and Slurm jobs."""
