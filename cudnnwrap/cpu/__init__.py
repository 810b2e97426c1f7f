"""The CPU backend: NumPy, and machine code from LLVM where llvmlite is installed."""
