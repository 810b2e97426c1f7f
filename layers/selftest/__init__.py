"""The cases of `cudnnwrap doctor --full`, which the test suite runs too, and what runs them."""
