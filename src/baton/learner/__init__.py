"""Gradients and the optimizer."""

from baton.learner.learner import Critic as Critic
from baton.learner.learner import Learner as Learner
from baton.learner.objective import Objective as Objective
from baton.learner.optimizer import Optimizer as Optimizer
