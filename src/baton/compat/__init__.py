"""verl's command line, keys, scores and metric names.

Reward workers import `scorers` and `calls`, so nothing is imported here.
"""
