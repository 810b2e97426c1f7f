"""The compiler's passes, one a file. `graph/compile.py` runs them in order."""
