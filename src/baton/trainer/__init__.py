"""The training loop and validation."""

from baton.trainer.credit import Credit as Credit
from baton.trainer.loop import Trainer as Trainer
from baton.trainer.pipeline import Pipeline as Pipeline
from baton.trainer.sft import SftTrainer as SftTrainer
from baton.trainer.stop import Stop as Stop
from baton.trainer.stop import StoppedError as StoppedError
from baton.trainer.validation import Validator as Validator
