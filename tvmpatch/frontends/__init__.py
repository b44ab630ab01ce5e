"""The array libraries, each behind a `base.Frontend`. None is imported that the caller has not imported.

A call enters at `calls`, which finds its front end in `arrays`. That front end's `call` then plans and runs it.
"""
