"""The JSON Schemas and the reference pages follow from the code."""

import json
import re
import runpy
import tomllib

import jsonschema
import pytest

from tokenmill.schemas import Quota
from tokenmill.schemas.recipe_parsing import parse_recipe

from support import ROOT, build_texts, make_texts


def validator(name):
    schema = json.loads((ROOT / f"schemas/{name}.schema.json").read_text())
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema)


def published():
    return runpy.run_path(str(ROOT / "scripts/publish_reference.py"))["contents"]()


def test_the_published_files_are_current():
    for path, content in published().items():
        assert path.read_text() == content, "Run .venv/bin/python scripts/publish_reference.py"


def test_a_real_manifest_fits_its_schema_and_a_spoilt_one_does_not(tmp_path):
    build_texts(tmp_path, [*make_texts(9), {"text": 7}], validation=Quota(docs=2), max_bad_rows=1)
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    validator("manifest").validate(manifest | {"a later key": 1})
    manifest["splits"]["train"]["shards"][0]["files"]["tokens"]["path"] = "../elsewhere.npy"
    assert not validator("manifest").is_valid(manifest)


@pytest.mark.parametrize("page", ["guides/mix.md", "guides/refresh.md"])
def test_the_recipes_in_the_docs_are_valid(page):
    examples = re.findall(r"```toml\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert examples
    for settings in map(tomllib.loads, examples):
        validator("recipe").validate(settings)
        assert parse_recipe({"tokenizer": "-", "out": "-"} | settings).sources
        assert not validator("recipe").is_valid(settings | {"shard_token": 1})
