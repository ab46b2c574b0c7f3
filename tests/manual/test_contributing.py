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
    """A folder for PYTHONPATH, with the four examples added as the page says."""
    folder = tmp_path_factory.mktemp("extended")
    package = shutil.copytree(Path(tokenmill.stages.__file__).parent.parent, folder / "tokenmill")
    for recipe in RECIPES.values():
        example, module = re.search(r"Copy \[`(.*?)`\]\S*\sto\s`(.*?)`", recipe).groups()
        shutil.copy(ROOT / example, package / module)
        path, table, line = re.search(r"In `(.*?)`, add this line to `(\w+)`:\s+```python\n(.*)", recipe).groups()
        code, added = re.subn(
            rf"(?ms)^({table}\b.*?)^    }}", rf"\1{line}\n    }}", (package / path).read_text(), count=1
        )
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


@pytest.mark.parametrize("name", ["filter", "input format", "tokenizer family", "export"])
def test_a_recipe_works(name, extended, tmp_path):
    run(re.search(r"```sh\n(.*?)```", RECIPES[name], re.DOTALL)[1], extended, tmp_path)


def test_the_reference_lists_what_was_added(extended, tmp_path):
    script = f"import runpy; print(*runpy.run_path('{ROOT}/scripts/publish_reference.py')['contents']().values())"
    pages = run(f'python -c "{script}"', extended, tmp_path)
    assert "| `min_score` | `--min-score` | number |  |" in pages.split("## `[filters]`")[1].split("##")[0]
    assert '"xml"' in pages


def test_a_filters_settings_name_the_parts_and_a_refresh_keeps_them(extended, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.jsonl").write_text('{"text": "one", "score": 0.9}\n{"text": "two", "score": 0.1}\n')
    script = """
        tokenmill build in --min-score 0.5 --tokenizer bytes --validation-docs 0 --out out
        echo '{"text": "three", "score": 0.6}\n{"text": "four", "score": 0.2}' > in/b.jsonl
        tokenmill refresh out
        tokenmill verify out --sources
        ! tokenmill build in --min-score 0.7 --tokenizer bytes --validation-docs 0 --out out || exit 1
    """
    run(script, extended, tmp_path)
    assert re.search(r'"low_score": ?2', (tmp_path / "out/manifest.json").read_text())
