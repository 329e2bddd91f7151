"""The config: its schema, how it is read, and the checks between its keys."""

from baton.config.commands import Command as Command
from baton.config.loading import ConfigSource as ConfigSource
from baton.config.loading import load_config as load_config
from baton.config.schema import Aggregation as Aggregation
from baton.config.schema import AlgorithmConfig as AlgorithmConfig
from baton.config.schema import Config as Config
from baton.config.schema import DataConfig as DataConfig
from baton.config.schema import DataSource as DataSource
from baton.config.schema import EvalConfig as EvalConfig
from baton.config.schema import ModelConfig as ModelConfig
from baton.config.schema import OptimConfig as OptimConfig
from baton.config.schema import RewardConfig as RewardConfig
from baton.config.schema import RolloutConfig as RolloutConfig
from baton.config.schema import TrainConfig as TrainConfig
