"""The built-in training and evaluation loops, each written on a `Session`."""
