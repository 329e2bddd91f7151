"""What a run reports: its metrics, its folder, and whoever watches it."""

from baton.tracking.eval_folder import EvalFolder as EvalFolder
from baton.tracking.metrics import Clock as Clock
from baton.tracking.metrics import rollout_metrics as rollout_metrics
from baton.tracking.observer import Observer as Observer
from baton.tracking.observer import StepReport as StepReport
from baton.tracking.run_folder import RunFolder as RunFolder
