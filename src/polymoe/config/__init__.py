"""The typed config schema and its loader."""

from polymoe.config.load import ConfigLike, load_config
from polymoe.config.schema import Config, LoraConfig, ModelConfig, TrainConfig
from polymoe.config.task import HubSource, TaskConfig

__all__ = ["Config", "ConfigLike", "HubSource", "LoraConfig", "ModelConfig", "TaskConfig", "TrainConfig", "load_config"]
