"""From a command's arguments to its config, which imports Lightning only if the command needs a Trainer."""

from magna_scale.cli.config import PLAIN_TRAINER_KEYS, Config
from magna_scale.cli.imports import frozen_imports
from magna_scale.cli.keys import COMMAND_KEYS, TRAINING_COMMANDS

PLAIN_SECTIONS = "data.", "model.network.", "correct_and_smooth."


def parse(command: str, args: list[str]) -> Config:
    plain = {*(key.name for key in COMMAND_KEYS[command]), *(f"trainer.{name}" for name in PLAIN_TRAINER_KEYS)}
    names = [arg.partition("=")[0].lstrip("-") for arg in args if arg.startswith("-")]
    if command not in TRAINING_COMMANDS and all(name in plain or name.startswith(PLAIN_SECTIONS) for name in names):
        config = Config(command, args)
        if command in ("prepare", "analyze") or config.scores_in_one_cpu_process():
            return config
    with frozen_imports("pytorch_lightning"):
        from magna_scale.cli.trainer_config import TrainerConfig
    return TrainerConfig(command, args)
