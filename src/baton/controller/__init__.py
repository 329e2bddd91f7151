"""Workers, and the groups through which one process drives them."""
