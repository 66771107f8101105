"""Reading checkpoints: headers, layers and tensors."""
