"""The public functions of tensors, by family. Each takes arrays wherever it takes tensors.

They check plain arguments and then run a function of nodes, most often from `graph/composed`.
"""
