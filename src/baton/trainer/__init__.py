"""The training loop and validation."""

from baton.trainer.loop import Trainer as Trainer
from baton.trainer.validation import Validator as Validator
