"""The only place that builds parts from a config and joins them."""

from baton.runner.importing import without_collections

with without_collections():
    from baton.runner.evaluation import evaluate as evaluate
    from baton.runner.placement import preview as preview
    from baton.runner.summary import summarise as summarise
    from baton.runner.summary import try_reward as try_reward
    from baton.runner.workflow import planned as planned
    from baton.runner.workflow import train as train
