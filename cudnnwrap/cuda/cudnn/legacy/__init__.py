"""cuDNN's legacy API, with a file for each family of its functions.

What it lacks (bfloat16, 2**31 elements, some modes and layouts) runs as generated loops.
"""
