"""What the operators' definitions are made of."""
