"""Settings: their schema, how they are read, and the checks between them."""

from baton.config.algorithm import Aggregation as Aggregation
from baton.config.algorithm import AlgorithmConfig as AlgorithmConfig
from baton.config.commands import Command as Command
from baton.config.loading import ConfigSource as ConfigSource
from baton.config.loading import load_config as load_config
from baton.config.schema import Config as Config
from baton.config.schema import DataConfig as DataConfig
from baton.config.schema import DataSource as DataSource
from baton.config.schema import EvalConfig as EvalConfig
from baton.config.schema import ModelConfig as ModelConfig
from baton.config.schema import OptimConfig as OptimConfig
from baton.config.schema import RolloutConfig as RolloutConfig
from baton.config.schema import TrainConfig as TrainConfig
from baton.config.scoring import RewardConfig as RewardConfig
