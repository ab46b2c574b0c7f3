from pathlib import Path

import pytest
from manual.pages import Block, Session

from support import HUB, hub


@pytest.fixture
def session(request, tmp_path, monkeypatch, capsys, cli):
    """A Session in an empty folder, in which the Hub's names of two tokenizers lead to their files."""
    for name in ("gpt2", "pythia"):
        (tmp_path / HUB[name]).mkdir(parents=True)
        for file in Path(hub(name)).glob("*.json"):
            (tmp_path / HUB[name] / file.name).symlink_to(file)
    monkeypatch.chdir(tmp_path)
    session, failures = Session(cli, capsys, monkeypatch), request.session.testsfailed
    yield session
    if request.session.testsfailed == failures:
        assert session.used == {each for each in request.node.callspec.params.values() if isinstance(each, Block)}
