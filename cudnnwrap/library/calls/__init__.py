"""The calls of level 1, by family: their descriptors, checks and definitions as loops."""
