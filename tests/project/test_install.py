"""The package as users get it: outside the checkout, from a wheel or from git."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from commands import REPOSITORY, SMALL, read_json

from magna_scale.settings.recipes import recipes

pytestmark = pytest.mark.system


def call(*command, **options):
    return subprocess.check_output([str(word) for word in command], text=True, **options)


def installed_files(site):
    return {path.relative_to(site): path.read_bytes() for path in site.glob("magna_scale/**/*") if path.is_file()}


def test_a_copy_from_a_wheel_or_from_git_trains_and_finds_its_recipes(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    ignore = shutil.ignore_patterns("__pycache__")
    for folder in ("magna_scale", "configs"):
        shutil.copytree(REPOSITORY / folder, source / folder, ignore=ignore)
    for file in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(REPOSITORY / file, source)
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
        call(*git, *step)
    call(sys.executable, "-m", "build", "--no-isolation", source)  # through an sdist
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    for package, target in [(*source.glob("dist/*.whl"), site), (f"git+{source.as_uri()}", tmp_path / "from_git")]:
        call(sys.executable, "-m", "pip", "install", "-q", *offline, "--target", target, package)
    shutil.rmtree(source)
    assert installed_files(tmp_path / "from_git") == installed_files(site)
    assert Path("from_git/bin/magna-scale").read_text() == (site / "bin/magna-scale").read_text()

    environment = {**os.environ, "PYTHONPATH": str(site)}
    script = "from magna_scale.settings.recipes import recipes; print(*recipes().values(), sep='\\n')"
    found = call(sys.executable, "-c", script, env=environment).splitlines()
    assert found == [f"{site}/magna_scale/configs/{name}.yaml" for name in recipes()]
    flags = f"--config arxiv/neighbor --data.dataset demo {SMALL} --trainer.default_root_dir run"
    flags += " --model.network.backend reference"  # this copy would compile the other kernels afresh
    call(site / "bin/magna-scale", "fit", *flags.split(), env=environment)
    assert read_json("run/run.json")["finished"]
    assert "standardize: true" in Path("run/config.yaml").read_text()
