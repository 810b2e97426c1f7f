"""The primitives, by family. Each class has all the rules of one op, side by side.

A lowercase function beside it handles the cases that need no node, such as an empty input.
"""
