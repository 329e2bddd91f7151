"""Gradients and the optimizer."""

from baton.learner.learner import Learner as Learner
from baton.learner.learner import Objective as Objective
from baton.learner.optimizer import Optimizer as Optimizer
