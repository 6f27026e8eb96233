"""The commands, their defaults, and the config keys that belong to no class. It imports no torch."""

from typing import Any, NamedTuple

COMMANDS = {
    "prepare": "Download, convert and partition a dataset ahead of a job, and verify its store.",
    "fit": "Train. The same command on the same run directory continues an unfinished run.",
    "tune": "Search for better settings on validation, and write them to best.yaml.",
    "validate": "Score a checkpoint on the validation nodes, and write validate.json.",
    "test": "Score a checkpoint on the test nodes, and write test.json.",
    "predict": "Predict for every node with a checkpoint, and write predictions.parquet, or a CSV file.",
    "analyze": "Describe a checkpoint's training, scores and attention, and write analysis.html.",
    "leaderboard": "Train and score several seeds, and write the report for an OGB submission.",
}

# What applies where neither a config nor the class itself says otherwise.
DEFAULTS: dict[str, Any] = {
    "seed_everything": 0,
    "data": {"sampler": {"class_path": "magna_scale.NeighborSampler"}},
    "model": {"network": {"class_path": "magna_scale.MAGNA", "init_args": {"hidden_channels": 64, "num_layers": 2}}},
    "optimizer": {"class_path": "torch.optim.AdamW", "init_args": {"lr": 0.01}},
    "lr_scheduler": {"class_path": "magna_scale.WarmupCosineLR"},
    "trainer": {
        "num_sanity_val_steps": 0,
        "log_every_n_steps": 1,
        "enable_model_summary": False,
    },
}

TRAINING_COMMANDS = "fit", "tune", "leaderboard"
DEFAULT_EPOCHS = 10  # if neither trainer.max_epochs nor trainer.max_steps is set
DEFAULT_TRIALS = 30


class Key(NamedTuple):
    name: str
    type: Any
    default: Any
    help: str


# Every command accepts these, so that one config file serves them all.
TRAINING_KEYS = [
    Key(
        "early_stopping.patience",
        int | None,
        None,
        "Stop after this many validations without a better model.monitor; null never stops early.",
    ),
    Key("early_stopping.min_delta", float, 0.0, "The gain in that score that counts as better."),
    Key("checkpoint_minutes", float, 10.0, "Write last.ckpt this often, as well as between epochs."),
    Key(
        "tf32", bool, False, "Let GPUs from the A100 on multiply float32 matrices in TF32: faster, with 10-bit inputs."
    ),
]

_NORMS = "With degrees D, DAD is D^-1/2 A D^-1/2, DA is D^-1 A, and AD is A D^-1."
SMOOTHING_KEYS = [
    Key(f"correct_and_smooth.{name}", *rest)  # type: ignore[arg-type]
    for name, *rest in [
        ("enabled", bool, False, "Refine the results of validate, test and predict with the training labels."),
        ("num_correction_layers", int, 50, "Steps that spread the training nodes' errors; 0 only smooths."),
        ("correction_alpha", float, 0.8, "The share of each such step that comes from the neighbors."),
        ("correction_norm", str, "DAD", f"The edges' weights in those steps. {_NORMS}"),
        ("scale", float | None, None, "Multiplies the spread errors; null scales each to the training nodes' mean."),
        ("num_smoothing_layers", int, 50, "Steps that spread the corrected predictions and the training labels."),
        ("smoothing_alpha", float, 0.8, "The share of each such step that comes from the neighbors."),
        ("smoothing_norm", str, "DAD", "The edges' weights in those steps: DAD, DA or AD."),
    ]
]

_EVALUATING = [
    Key("ckpt_path", str | None, None, "The checkpoint. It supplies the model and data settings; flags win."),
    Key(
        "out",
        str | None,
        None,
        "The file or folder for the result, instead of the checkpoint's run directory.",
    ),
]
COMMAND_KEYS = {
    "prepare": [Key("download_only", bool, False, "Only download, as on a login node; convert later, offline.")],
    "fit": [Key("ckpt_path", str | None, None, "A checkpoint to continue from, with its settings; flags win.")],
    "tune": [
        Key("out", str | None, None, "The folder for the trials, best.yaml and the report. Workers may share it."),
        Key("trials", int | None, None, f"How many trials, in all. null is {DEFAULT_TRIALS}, unless minutes is set."),
        Key("minutes", float | None, None, "About how long the whole search may take, with its fresh seeds."),
        Key("space", str | None, None, "A YAML file of keys, each with a list or a range. null suits MAGNA."),
        Key("seeds", int, 1, "A trial's score is the mean of this many runs. More suit few validation nodes."),
    ],
    "validate": _EVALUATING,
    "test": _EVALUATING,
    "predict": [*_EVALUATING, Key("embeddings", bool, False, "Also write each node's output of the last block.")],
    "analyze": [
        *_EVALUATING,
        Key("split", str, "valid", "The nodes that are scored: valid or test."),
        Key("node", str | None, None, "A node whose multi-hop attention is listed, by its id."),
        Key("top", int, 20, "How many nodes that list holds, for each block."),
    ],
    "leaderboard": [
        Key("out", str | None, None, "The folder for the runs, seed-0, seed-1 and so on, and for the report."),
        Key("seeds", int | None, None, "How many seeds, from 0, in the place of seed_everything. null is as OGB asks."),
        Key("collect", bool, False, "Train nothing: report the runs that are in --out, as from slurm/seeds.sbatch."),
        Key("rank", bool, False, "Train and test nothing: rank the configs of all runs beneath --out on validation."),
        Key("external_data", str | None, None, "For the report: the data that you used beyond the dataset's own."),
    ],
}
