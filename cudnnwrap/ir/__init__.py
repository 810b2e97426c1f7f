"""What a kernel is made of: scalar expressions, loops, and the formulas written in them."""
