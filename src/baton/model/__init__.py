"""Loading, and the pieces of the fast path that the learner and the sampler share."""

from baton.model.loading import ModelSource as ModelSource
from baton.model.policy import Policy as Policy
