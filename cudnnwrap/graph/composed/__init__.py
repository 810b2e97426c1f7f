"""Ops that are composed of primitives, one family a file.

Each is a function from nodes to nodes. Its positional arguments are nodes, and its keyword
arguments are plain hashable values. It checks shapes and dtypes; the public function of the same
name in `tensor/functions` checks the other arguments.
"""
