"""Every config key, with its type, range, default and meaning.

`make docs` writes them into docs/config.md. Where `None` stands for a value that baton works out,
the key's docstring ends in "Default: ...", which the table shows in its place.
"""
