"""``magna-scale validate``."""

from magna_scale.cli.config import Config
from magna_scale.cli.scoring import score_split


def validate(config: Config) -> None:
    score_split(config, "Validation")
