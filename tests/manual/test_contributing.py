"""Follow each recipe of CONTRIBUTING.md in a copy of the installed package."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tokenmill.stages

ROOT = Path(__file__).parents[2]
RECIPES = dict(re.findall(r"## Add an? (.*?)\n(.*?)(?=\n## )", (ROOT / "CONTRIBUTING.md").read_text(), re.DOTALL))

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    """A folder for PYTHONPATH, with the examples added as the page says."""
    folder = tmp_path_factory.mktemp("extended")
    package = shutil.copytree(Path(tokenmill.stages.__file__).parent.parent, folder / "tokenmill")
    for recipe in RECIPES.values():
        example, module = re.search(r"Copy \[`(.*?)`\]\S*\sto\s`(.*?)`", recipe).groups()
        shutil.copy(ROOT / example, package / module.removeprefix("src/tokenmill/"))
        path, table, line = re.search(r"In `(.*?)`, add this line to `(\w+)`.*:\s+```python\n(.*)", recipe).groups()
        path = path.removeprefix("src/tokenmill/")
        code, added = re.subn(rf"(?ms)^({table}\b.*?)^( *}})", rf"\1{line}\n\2", (package / path).read_text(), count=1)
        assert added
        (package / path).write_text(code)
    return folder


def run(script, extended, folder):
    environment = {"PYTHONPATH": str(extended), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(
        ["bash", "-eo", "pipefail", "-c", script],
        cwd=folder,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("name", ["step of selection", "input format", "tokenizer family", "export"])
def test_a_recipe_works(name, extended, tmp_path):
    run(re.search(r"```sh\n(.*?)```", RECIPES[name], re.DOTALL)[1], extended, tmp_path)


def test_the_reference_lists_what_was_added(extended, tmp_path):
    script = f"import runpy; print(*runpy.run_path('{ROOT}/scripts/publish_reference.py')['contents']().values())"
    pages = run(f'python -c "{script}"', extended, tmp_path)
    assert '"xml"' in pages
