"""The checks that stand in for a GPU, each with planted faults that it must catch."""
