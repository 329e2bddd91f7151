"""What a run reports: its metrics, its folder, and whoever watches it."""

from baton.tracking.folders import EvalFolder as EvalFolder
from baton.tracking.folders import RunFolder as RunFolder
from baton.tracking.metrics import Clock as Clock
from baton.tracking.metrics import Observer as Observer
from baton.tracking.metrics import StepReport as StepReport
from baton.tracking.metrics import rollout_metrics as rollout_metrics
