"""The maths, as pure functions of tensors."""

from baton.algorithms.advantages import grpo as grpo
from baton.algorithms.losses import ppo as ppo
from baton.algorithms.losses import reinforce as reinforce
from baton.algorithms.losses import response_weights as response_weights
