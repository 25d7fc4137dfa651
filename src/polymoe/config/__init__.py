"""The typed config schema and its loader."""

from polymoe.config.load import ConfigLike, load_config
from polymoe.config.model import LoraConfig, ModelConfig, MoeConfig
from polymoe.config.schema import Config, MonitorConfig, ParallelConfig, TrainConfig
from polymoe.config.task import GenerateConfig, HubSource, TaskConfig
from polymoe.config.yaml_text import dump_yaml

__all__ = [
    "Config",
    "ConfigLike",
    "GenerateConfig",
    "HubSource",
    "LoraConfig",
    "ModelConfig",
    "MoeConfig",
    "MonitorConfig",
    "ParallelConfig",
    "TaskConfig",
    "TrainConfig",
    "dump_yaml",
    "load_config",
]
