"""The config: its schema, how it is read, and the checks between its keys."""

from baton.config.commands import Command as Command
from baton.config.loading import ConfigSource as ConfigSource
from baton.config.loading import load_config as load_config
from baton.config.schema import Config as Config
from baton.config.sections.algorithm import Aggregation as Aggregation
from baton.config.sections.algorithm import AlgorithmConfig as AlgorithmConfig
from baton.config.sections.algorithm import OptimConfig as OptimConfig
from baton.config.sections.data import DataConfig as DataConfig
from baton.config.sections.model import ModelConfig as ModelConfig
from baton.config.sections.rewards import RewardConfig as RewardConfig
from baton.config.sections.rollout import EvalConfig as EvalConfig
from baton.config.sections.rollout import RolloutConfig as RolloutConfig
from baton.config.sections.train import TrainConfig as TrainConfig
from baton.config.sections.values import DataSource as DataSource
