"""verl's tool files, classes and functions, which load unchanged."""
