"""A key replaces that key and nothing else, wherever it comes from."""

import shlex
from pathlib import Path

import pytest
import yaml
from commands import run

from magna_scale import InputError
from magna_scale.cli.arguments import parse_arguments
from magna_scale.settings.keys import section_of
from magna_scale.settings.layers import flattened, nested
from magna_scale.settings.recipes import recipes
from magna_scale.settings.resolve import resolve
from magna_scale.training.experiment import training_parser
from magna_scale.training.fit import fit


def resolved(flags="", **lower):
    return resolve(training_parser(), parse_arguments(fit, shlex.split(flags))[0], **lower)


def printed(command, capsys):
    with pytest.raises(SystemExit):
        run(f"{command} --print_config")
    return capsys.readouterr().out


def test_the_later_source_wins():
    Path("mine.yaml").write_text("model: {network: {init_args: {hops: 3, heads: 2}}}")
    chosen = {f"model.network.{name}": 1 for name in ("hops", "heads", "expansion", "num_layers")}
    stored = [{f"model.network.{name}": 4 for name in ("hops", "heads", "expansion")}]
    network = section_of(resolved("--config mine.yaml --model.network.hops 5", chosen=chosen, stored=stored), "model")
    names = "hidden_channels", "num_layers", "expansion", "heads", "hops"
    assert [network[f"network.{name}"] for name in names] == [64, 1, 4, 2, 5]


@pytest.mark.parametrize(
    "flags",
    [
        "--optimizer.lr 1e-3",
        "--optimizer.init_args.lr=0.001",
        "--optimizer '{init_args: {lr: 1e-3}}'",
        "--optimizer optimizer.yaml",
        "-c configs/outer.yaml",
        "--optimizer.lr 1e-3 --optimizer AdamW",
        "--optimizer.lr 1e-3 --optimizer.class_path torch.optim.adamw.AdamW",
    ],
)
def test_each_way_of_writing_a_key_gives_the_same(flags):
    Path("configs").mkdir()
    Path("configs/outer.yaml").write_text("optimizer: inner.yaml")
    for file in ("optimizer.yaml", "configs/inner.yaml"):
        Path(file).write_text("init_args: {lr: 1e-3}\nclass_path: AdamW")
    assert resolved(flags) == resolved() | {"optimizer.lr": 0.001}


@pytest.mark.filterwarnings("error")
def test_another_class_keeps_the_arguments_that_it_shares():
    settings = resolved("--config products/cluster --optimizer SGD --model.network magna_scale.baselines.GCN")
    assert (settings["optimizer.lr"], settings["optimizer.momentum"]) == (0.005, 0)
    assert settings["model.network.hidden_channels"] == resolved("-c products/cluster")["model.network.hidden_channels"]
    assert not {"optimizer.betas", "model.network.hops"} & settings.keys()


@pytest.mark.parametrize("change", ["--data.sampler ClusterSampler", "--config mine.yaml"])
def test_another_sampler_starts_from_its_own_defaults(change):
    Path("mine.yaml").write_text("data: {sampler: {class_path: ClusterSampler}}")
    sampler = section_of(resolved(f"--config arxiv/neighbor {change}"), "data.sampler")
    assert (sampler["batch_size"], sampler["num_neighbors"]) == (10, None)


def test_a_flag_appends_to_a_list_and_reaches_into_a_value():
    settings = resolved(
        "--trainer.callbacks+=Timer --trainer.callbacks+=EarlyStopping --trainer.callbacks.monitor 007 "
        "--trainer.logger CSVLogger --trainer.logger.init_args.save_dir logs --model.class_weights.spam 5 "
        "--data.sampler.num_neighbors+=1 --optimizer.dict_kwargs.lr 2 --data.tables.unlabelled \"['1e3']\""
    )
    timer, stopping = settings["trainer.callbacks"]
    assert timer["class_path"].endswith(".Timer")
    assert (stopping["init_args"]["monitor"], settings["trainer.logger"]["init_args"]["save_dir"]) == ("007", "logs")
    assert (settings["model.class_weights"], settings["data.sampler.num_neighbors"]) == ({"spam": 5}, [5, 3, 1])
    assert settings["data.tables.unlabelled"] == ["1e3"]
    assert flattened(nested(settings)) == settings


def test_a_null_length_is_the_default_unless_steps_limit_the_run():
    chosen = {"trainer.max_epochs": 200}
    assert resolved("--trainer.max_epochs null", chosen=chosen)["trainer.max_epochs"] == 200
    assert resolved("-c arxiv/cluster --trainer.max_epochs null")["trainer.max_epochs"] == 10
    assert resolved("-c arxiv/cluster --trainer.max_epochs null --trainer.max_steps 5")["trainer.max_epochs"] is None


def test_every_recipe_leaves_nothing_to_auto():
    assert len(recipes()) > 20
    assert [name for name, path in recipes().items() if yaml.safe_load(path.read_text())["auto"] is not False] == []


def test_a_printed_config_leaves_open_what_the_command_does(capsys):
    layer = flattened(yaml.safe_load(printed("fit --model.network.hops 2", capsys)))
    assert (layer["model.network.hops"], layer["model.network.expansion"]) == (2, 2)
    assert not {"model.network.heads", "data.sampler", "trainer.max_epochs"} & layer.keys()
    assert flattened(yaml.safe_load(printed("fit --auto false", capsys))) == resolved("--auto false")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data.datset cora", r"data\.datset.*--help"),
        ("--data.dataset my graph", "graph follows no flag"),
        ("--model.network.hop 3", "hop.*--help"),
        ("--model.network.hops many", "^In model.network: hops is many; set it to a whole number"),
        ("--data.sampler.max_edges 1e6", "max_edges is 1000000.0; set it to a whole number, in digits alone"),
        ("--data.sampler.num_neighbors 5,3", r"num_neighbors is 5,3; set it to a list in square brackets"),
        ("--data.sampler FullGraphSampler --data.sampler.batch_size 5", "batch_size"),
        ("--data.memory_gb 8GB", r"^data.memory_gb is 8GB; set it to a number\."),
        ("--model.network null", "model.network"),
        ("--lr_scheduler null --lr_scheduler.warmup 0", "lr_scheduler is null"),
        ("--data.sampler Random", "data.sampler is Random, which names no class"),
        ("--model.label_smoothing 2", "label_smoothing is 2.0"),
        ("--model.consistency_weight -1", "consistency_weight is -1.0"),
        ("--model.consistency_temperature 0", "consistency_temperature is 0.0"),
        ("--correct_and_smooth.smoothing_norm sym", "one of: DAD, DA, AD"),
        ("--correct_and_smooth.scale=2", "scale has no effect .* add --correct_and_smooth.enabled true"),
        ("--trainer.precision 12", "precision is 12; set it to one of 64, 32, 16, .*bf16-mixed"),
        ("--seed_everything -3", "seed_everything is -3"),
        ("--checkpoint_minutes -1", "checkpoint_minutes is -1"),
        ("--early_stopping null", "early_stopping"),
    ],
)
def test_a_mistake_is_refused_in_one_short_line(flags, message):
    with pytest.raises(InputError, match=message) as refusal:
        resolved(flags)
    text = str(refusal.value)
    assert len(text) < 500
    assert text.count("--help") <= 1
    assert "\n" not in text
    assert "Union" not in text


@pytest.mark.parametrize(
    "text",
    [
        "data:\n  datset: cora",
        "data: [",
        "- 1",
        "model:\n\tnetwork: MAGNA",
        "data:\ntrainer:",
        "trainer:\n  max_epochs: 1\ntrainer:\n  devices: 1",
    ],
)
def test_a_bad_config_file_is_named(text):
    Path("mine.yaml").write_text(text)
    with pytest.raises(InputError, match=r"mine\.yaml"):
        resolved("--config mine.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_config_file_saved_on_windows(encoding):
    Path("mine.yaml").write_text("# größer\noptimizer:\n  lr: 1e-3\n", encoding, newline="\r\n")
    assert resolved("--config mine.yaml")["optimizer.lr"] == 0.001
