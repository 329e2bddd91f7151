"""The only place that builds parts from a config and joins them."""

from baton.runner.plan import make_plan as make_plan
from baton.runner.summary import preview as preview
from baton.runner.summary import summarise as summarise
from baton.runner.summary import try_reward as try_reward
from baton.runner.workflow import train as train
