"""Runs a plan's groups as submitit jobs. They write Records and nothing else."""
