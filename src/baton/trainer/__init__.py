"""The training loop and validation."""

from baton.trainer.loop import Trainer as Trainer
from baton.trainer.pipeline import Pipeline as Pipeline
from baton.trainer.stop import Stop as Stop
from baton.trainer.stop import StoppedError as StoppedError
from baton.trainer.validation import Validator as Validator
