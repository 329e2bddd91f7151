"""What a run reports: its metrics, its folder, and whoever watches it."""

from baton.tracking.metrics import Clock as Clock
from baton.tracking.metrics import rollout_metrics as rollout_metrics
from baton.tracking.report import Observer as Observer
from baton.tracking.report import StepReport as StepReport
from baton.tracking.run_folder import RunFolder as RunFolder
from baton.tracking.warnings import warn_if_not_learning as warn_if_not_learning
