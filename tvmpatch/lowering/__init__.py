"""The compiler's passes that every backend shares. They turn scheduled loops into flat statements.

`flatten` runs them in order. Most lower one of the annotations in `schedules.primitives`, and `nests` has their tools.
"""
