"""Scoring: reward functions, a reward model, a judge, and their metrics.

Every reward worker imports this file, so it imports nothing.
"""
