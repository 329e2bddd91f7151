"""The check behind `make test-verl-scripts`: lists of verl's arguments, each trained for a step."""
