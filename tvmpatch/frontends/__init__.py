"""The array libraries, each behind `base.Frontend`. None is imported that the caller has not imported."""
