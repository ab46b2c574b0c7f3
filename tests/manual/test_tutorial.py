"""The tutorial, from an empty folder to its score."""

import subprocess
import sys

import pytest
from manual.pages import runs

from tokenmill.reader import Dataset


def python(*words):
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


@pytest.mark.slow
@runs("tutorial.md", script="import sysconfig", corpus="make_corpus.py a-f", build="tokenmill build")
@runs("tutorial.md", look="tokenmill show", verify="tokenmill verify", refresh="tokenmill refresh", diff="diff data")
@runs("tutorial.md", load="Dataset.open", score="BitsPerByte")
def test_the_tutorial(session, script, corpus, build, look, verify, refresh, diff, load, score):
    session.programs["python"] = python
    session.save(script)
    session.shell(corpus)
    session.shell(build, any_figures=True)
    session.shell(look, any_figures=True)
    assert "version 1 is sound" in session.shell(verify)
    assert "committed version 2" in session.shell(refresh)
    session.shell(diff, any_figures=True)

    session.python(load)
    counts = session.names["counts"]
    assert counts.sum() - len(counts) == Dataset.open("data")["train"].entry.tokens
    assert float(session.python(score).split()[0]) == pytest.approx(2.8, abs=0.5)
