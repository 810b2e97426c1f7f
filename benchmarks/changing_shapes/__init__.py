"""Training on sizes that change at every step, with an empty cache, beside eager PyTorch."""
