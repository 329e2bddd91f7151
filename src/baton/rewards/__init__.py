"""Scoring: reward functions, a reward model, a judge, and their metrics."""

from baton.rewards.failures import floored as floored
from baton.rewards.metrics import score_metrics as score_metrics
from baton.rewards.scorer import PartlyScored as PartlyScored
from baton.rewards.scorer import Scorer as Scorer
