"""verl's command line, keys, scores and metric names.

Reward workers import `scorers`, so nothing is imported here.
"""
