"""Ready-made networks."""

from layers.models.small import cnn

__all__ = ["cnn"]
