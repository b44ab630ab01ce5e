"""Running a function over an image too large for it, in overlapping tiles."""
