"""The manual's examples run, and its links lead somewhere."""

import re
import subprocess
from pathlib import Path

import pytest
import yaml
from commands import QUIET, REPOSITORY, SMALL, child_environment, metrics, predictions, read_json, run
from ogb_files import write_ogb

import magna_scale

PAGES = [REPOSITORY / "README.md", REPOSITORY / "CHANGELOG.md", *sorted(REPOSITORY.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples_print_what_their_comments_say(page):
    if page.name not in ("README.md", "targets.md"):  # whose commands have tests of their own
        for command in re.findall(r"^magna-scale (.*)", "".join(blocks(page, "sh")), re.MULTILINE):
            run(f"{command} {QUIET}")
    printed = []
    names = {"print": lambda *values: printed.append(" ".join(map(str, values)))}
    for code in blocks(page, "python"):
        printed.clear()
        exec(code, names)
        assert printed == re.findall(r"^print\(.*\)  # (.*)", code, re.MULTILINE) != []


def test_the_readmes_commands_run(tmp_path):
    write_ogb(tmp_path / "data")
    commands = re.findall(r"^magna-scale (.*)", "".join(blocks("README.md", "sh")), re.MULTILINE)
    for command in commands:
        run(f"{command} {QUIET} --data.sampler.num_parts 40")
    assert Path("runs/arxiv/test.json").exists()


def test_the_example_config_and_flags_run():
    Path("example.yaml").write_text(*blocks("docs/training.md", "yaml"))
    run(f"fit --config example.yaml {QUIET} --trainer.default_root_dir example")
    assert max(float(row["val_accuracy"]) for row in metrics("example")) > 0.9
    table = re.findall(r"^\|[^|`]*(?:`\S+`)? \| `(--.*)` \|$", (REPOSITORY / "docs/training.md").read_text(), re.M)
    assert len(table) == 7
    for flags in table:
        run(f"fit {SMALL} --trainer.max_epochs 1 {flags}")


@pytest.mark.slow
def test_a_newcomer_gets_from_two_files_to_predictions():
    script = "".join(blocks("docs/own-graph.md", "sh"))
    printed = subprocess.check_output(["bash", "-ec", script], env=child_environment(), text=True)
    assert re.search(r"^a06,honest,.*^b06,fraud,", printed, re.MULTILINE | re.DOTALL)
    assert predictions("later.parquet")[-1][:2] == ("c01", "fraud")


@pytest.mark.slow
def test_the_examples_of_other_targets_run():
    for line in "".join(blocks("docs/targets.md", "sh")).splitlines():
        if line.startswith("magna-scale "):
            run(f"{line.removeprefix('magna-scale ')} {QUIET}")
        else:
            subprocess.run(["bash", "-ec", line], check=True)
    assert read_json("runs/town/test.json")["r2"] > 0.7
    assert 700 < float(Path("rents.csv").read_text().split(",")[-1]) < 1200
    assert Path("genres.csv").read_text().splitlines()[1].startswith('0,"[""action"", ""drama""]",')


@pytest.mark.slow
def test_the_examples_of_other_inputs_run(capsys):
    for block in blocks("docs/inputs.md", "sh"):
        subprocess.run(["bash", "-ec", re.sub(r"(?m)^magna-scale .*", "", block)], check=True)
        for command, fails in re.findall(r"(?m)^magna-scale (.*?)( \|\| true)?$", block):
            run(f"{command} {QUIET}", status=2 * bool(fails))
    printed = yaml.safe_load(capsys.readouterr().err.partition("as --config:\n\n")[2].partition("\n\n")[0])
    assert printed["data"]["tables"] == yaml.safe_load(Path("forum.yaml").read_text())["data"]["tables"]
    assert read_json("runs/forum/test.json")["accuracy"] > 0.9
    assert Path("users.csv").read_text().splitlines()[-1].startswith("199,user,stays,")


def test_every_public_name_is_documented():
    page = (REPOSITORY / "docs/python.md").read_text()
    assert [name for name in magna_scale.__all__ if not re.search(rf"`(magna_scale\.)?{name}\b", page)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
