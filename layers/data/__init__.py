"""Data sets of labelled pictures."""

from layers.data.dataset import DataError, Dataset
from layers.data.sources import load, sample

__all__ = ["DataError", "Dataset", "load", "sample"]
