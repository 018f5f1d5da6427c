"""Recording what threads did, storing it, and explaining it."""
