"""PyTorch's front end. Each file here imports PyTorch, and only those before it in this list:

- `private` has the names that PyTorch does not promise to keep.
- `storages` and `tensors` reach a tensor's memory.
- `ops` registers our operators with PyTorch's dispatcher, and `autograd` gives their derivatives.
- `onnx` and `tracing` serve the exporters and `torch.jit.trace`. `chains` and `recomputed` serve two layers.
- `frontend` runs a public function's call, and `compiled` shows that to `torch.compile`.
"""
