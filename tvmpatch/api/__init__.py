"""The public functions, as planners."""
