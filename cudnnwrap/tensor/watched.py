"""`cw.Watched`, which programs for the first release may derive from."""


class Watched:
    """A base class for compatibility. It does nothing, since `jit` sees any object's changes."""

    @staticmethod
    def changed() -> None:
        """Do nothing: `jit` need not be told of a change."""
