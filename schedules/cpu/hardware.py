"""The sizes that the CPU's schedules plan for. Those that differ between processors are in `Space.target`."""

L1_BYTES = 32 * 1024  # Every processor's first cache holds so many.
TILE_BYTES = 768 * 1024  # A thread's padded tiles should stay in its L2 cache.
LEAST_TASKS = 8  # One image should give so many tasks.
LEAST_ELEMENTS = 2**14  # A task should move so many elements, to be worth a thread's while.
MOST_SQUARE_LANES = 16  # A larger square of vectors would not fit the registers.
