"""Data sets of labelled pictures."""

from layers.data.dataset import Dataset
from layers.data.errors import DataError
from layers.data.prefetching import prefetch
from layers.data.preprocessing import preprocess
from layers.data.sources import load, sample

__all__ = ["DataError", "Dataset", "load", "prefetch", "preprocess", "sample"]
