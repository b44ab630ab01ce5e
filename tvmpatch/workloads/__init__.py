"""Workload files: reading them, and recording them from a program."""
