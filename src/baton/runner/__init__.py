"""The only place that builds parts from a config and joins them."""

from baton.runner.local import train as train
from baton.runner.plan import Plan as Plan
from baton.runner.plan import make_plan as make_plan
from baton.runner.summary import summarise as summarise
from baton.runner.summary import try_reward as try_reward
