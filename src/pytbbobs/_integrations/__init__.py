"""What other libraries need in order to work with this one. None of them is required."""
