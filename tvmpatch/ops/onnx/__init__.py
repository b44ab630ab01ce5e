"""The operators in ONNX's standard ones, for runtimes that cannot call a kernel. No graph grows with its image."""
