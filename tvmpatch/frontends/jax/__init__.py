"""JAX: our kernels as one primitive, which XLA calls on its own buffers."""
