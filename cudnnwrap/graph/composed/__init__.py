"""Ops that are composed of primitives, one family a file.

Each is a function from nodes to nodes. Its positional arguments are nodes, and its keyword
arguments are plain hashable values. It checks shapes and dtypes; the public function of the same
name in `tensor/functions` checks the other arguments.

One that is marked `@composite` stays a single node, with its name and keyword arguments, until the
pass `expand` replaces it by its primitives. The other functions are helpers, or too thin to name.
"""
