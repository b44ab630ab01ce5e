"""Timing tvmpatch beside its baselines and the limits of the machine. Nothing here needs the compiler."""
