"""Runs a study as Slurm jobs."""
