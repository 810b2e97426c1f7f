"""`fit`, and what it needs: evaluation, checkpoints, progress and several ranks."""
