"""Send a run to TensorBoard, Weights & Biases, MLflow or a user's function."""

from baton.tracking.trackers.choice import BUILTINS as BUILTINS
from baton.tracking.trackers.choice import check_trackers as check_trackers
from baton.tracking.trackers.choice import is_installed as is_installed
from baton.tracking.trackers.dispatch import Trackers as Trackers
