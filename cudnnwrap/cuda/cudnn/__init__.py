"""The `cudnn` handle on cuDNN."""
