"""The package as users get it: outside the checkout, from a wheel or from git."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from commands import REPOSITORY, SMALL, read_json

from magna_scale.cli.recipes import recipes


def call(*command, **options):
    return subprocess.check_output([str(word) for word in command], text=True, **options)


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_trains_and_finds_its_recipes(tmp_path, route):
    source, site = tmp_path / "source", tmp_path / "site"
    ignore = shutil.ignore_patterns("__pycache__")
    for folder in ("magna_scale", "configs"):
        shutil.copytree(REPOSITORY / folder, source / folder, ignore=ignore)
    for file in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(REPOSITORY / file, source)
    if route == "wheel":
        call(sys.executable, "-m", "build", "--no-isolation", source)  # through an sdist
        (package,) = source.glob("dist/*.whl")
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
            call(*git, *step)
        package = f"git+{source.as_uri()}"
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    call(sys.executable, "-m", "pip", "install", "-q", *offline, "--target", site, package)
    shutil.rmtree(source)

    environment = {**os.environ, "PYTHONPATH": str(site)}
    script = "from magna_scale.cli.recipes import recipes; print(*recipes().values(), sep='\\n')"
    found = call(sys.executable, "-c", script, env=environment).splitlines()
    assert found == [f"{site}/magna_scale/configs/{name}.yaml" for name in recipes()]
    flags = f"--config arxiv/neighbor --data.dataset demo {SMALL} --trainer.default_root_dir run"
    call(site / "bin/magna-scale", "fit", *flags.split(), env=environment)
    assert read_json("run/run.json")["finished"]
    assert "standardize: true" in Path("run/config.yaml").read_text()
