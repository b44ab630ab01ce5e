"""Checking and timing kernels, for the tuner, kits and the benchmark."""
