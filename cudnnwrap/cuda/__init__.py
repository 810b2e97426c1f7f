"""The CUDA backend: cuDNN, cuBLASLt, cuRAND and kernels compiled by NVRTC."""
