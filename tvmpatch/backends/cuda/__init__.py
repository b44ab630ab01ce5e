"""NVIDIA's GPUs. NVRTC compiles their kernels, and cuda_launch.c starts them through the driver."""
