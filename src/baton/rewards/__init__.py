"""Scoring: reward functions, the processes that run them, and their metrics."""

from baton.rewards.metrics import score_metrics as score_metrics
from baton.rewards.scorer import Scorer as Scorer
