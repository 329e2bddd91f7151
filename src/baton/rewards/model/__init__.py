"""A sequence classifier as a reward. The driver encodes and batches, and workers hold weights."""

from baton.rewards.model.batches import share_batches as share_batches
from baton.rewards.model.classifier import Classifier as Classifier
from baton.rewards.model.classifier import Row as Row
from baton.rewards.model.scoring import RewardModel as RewardModel
from baton.rewards.model.source import ClassifierSource as ClassifierSource
