"""``magna-scale test``."""

from magna_scale.cli.config import Config
from magna_scale.cli.scoring import score_split


def test(config: Config) -> None:
    score_split(config, "Test")
