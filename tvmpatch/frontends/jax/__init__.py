"""JAX: our kernels as one primitive, which XLA calls on its own buffers."""

import jax

OLDEST = 0, 5

if jax.__version_info__ < OLDEST:
    raise RuntimeError(f"tvmpatch needs JAX {OLDEST[0]}.{OLDEST[1]} or newer, and this is {jax.__version__}")
