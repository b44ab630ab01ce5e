"""PyTorch: its tensors, our operators in its dispatcher, and their derivatives."""
