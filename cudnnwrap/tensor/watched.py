"""`cw.Watched`, which programs for the first release may derive from."""


class Watched:
    """A base class that does nothing: `jit` sees the changes of any object."""

    @staticmethod
    def changed() -> None:
        """Does nothing."""
