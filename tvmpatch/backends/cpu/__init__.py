"""The CPU: x86-64 and AArch64, through LLVM. The C files here give kernels their threads and scratch memory."""
