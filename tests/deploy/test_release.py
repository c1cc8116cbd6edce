"""The release workflow. It is not run here; scripts/check-install builds and tries the packages."""

import subprocess
import tomllib

import pytest
import yaml
from support import REPOSITORY, run

WORKFLOW = REPOSITORY / ".github" / "workflows" / "release.yml"


def test_the_workflow_passes_actionlint():
    run("actionlint", WORKFLOW, cwd=REPOSITORY)


def test_the_workflow_builds_with_the_rust_that_the_workspace_names():
    manifest = tomllib.loads((REPOSITORY / "Cargo.toml").read_text())
    build = yaml.safe_load(WORKFLOW.read_text())["jobs"]["build"]
    assert build["env"]["RUSTUP_TOOLCHAIN"] == manifest["workspace"]["package"]["rust-version"]


@pytest.mark.parametrize("command", ["release whl", "release wheel cuda", "check-install wheel whl"])
def test_a_wrong_argument_is_refused_before_anything_is_built(command):
    script, *arguments = command.split()
    done = subprocess.run([REPOSITORY / "scripts" / script, *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith(f"usage: scripts/{script} ")
