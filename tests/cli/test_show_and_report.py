import json
import os
import re
import subprocess
import sys
from html.parser import HTMLParser

import pytest

from tokenmill.cli.report import survey
from tokenmill.pipelines import refresh
from tokenmill.reader import Dataset
from tokenmill.schemas import Quota, Source

from support import TOKENMILL, build_from, build_texts, hub, joined, make_texts, write

MARKUP = '</p></style><script>alert(1)</script><img src=x onerror="alert(2)">&amp;'
CONTROLS = "\x1b[2J\x1b]0;title\x07\x9b31m\r\u202e"
HOSTILE = MARKUP + CONTROLS


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text, self.source = [], set(), "", path.read_text()
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    """The text, the source's name, the file's name and the id are all hostile."""
    folder = tmp_path_factory.mktemp("hostile")
    path = write(folder / "in" / "<img src=y>\x1b[1m.jsonl", [{"text": HOSTILE, "id": HOSTILE}])
    source = Source(name=HOSTILE, paths=(str(path.parent),), id_field="id")
    return build_from(folder, folder / "<b>out", sources=(source,))


@pytest.fixture(scope="module")
def pythia(tmp_path_factory):
    """Two versions, with drops and a lossy document."""
    folder = tmp_path_factory.mktemp("pythia")
    texts = ["held out", "a🐕b <no> yes", "", "word " * 100 + "cafe\u0301 end", "held out", *make_texts(20)]
    settings = {"validation": Quota(first=1), "shard_tokens": 150, "unscored_span": ("<", ">")}
    dataset = build_texts(folder, texts, tokenizer=hub("pythia"), **settings)
    write(folder / "in" / "b.jsonl", ["later"])
    refresh(dataset.root)
    return Dataset.open(dataset.root)


def test_show_gives_a_documents_origin_boundaries_bytes_and_mask(cli, pythia):
    status, out, _ = cli("show", pythia.root)
    document = pythia["train"][0]
    assert status == 0 and "from source corpus, file a.jsonl, row 1" in out
    assert re.search(r"^│<\|endoftext\|>│a│🐕│+b│ <│no│>│ yes│$", out, re.MULTILINE)
    columns = zip(document.tokens, document.byte_lengths, document.text_mask, strict=True)
    wanted = [(str(token), str(size), "yes" if scored else "no") for token, size, scored in columns]
    assert re.findall(r"^ +\d+ +(\d+) +(\d+) +(yes|no) ", out, re.MULTILINE) == wanted
    assert "lossy" in cli("show", pythia.root, "--document", 1, "--limit", 3)[1]


def test_show_finds_any_position_across_documents_and_shards(cli, pythia):
    tokens, edge = joined(pythia, "tokens").tolist(), pythia["train"].shard(0).entry.tokens
    for position in (0, edge - 1, edge, len(tokens) - 1):
        shown = json.loads(cli("show", pythia.root, "--token", position, "--context", 30, "--json")[1])["documents"]
        assert [p["id"] for each in shown for p in each["pieces"]] == tokens[max(position - 30, 0) : position + 31]
        for each in shown:
            document = pythia["train"][each["document"]]
            assert tokens[each["start"] :][: each["tokens"]] == document.tokens.tolist() and each["row"] == document.row
    assert re.search(rf"^> +{edge} ", cli("show", pythia.root, "--token", edge)[1], re.MULTILINE)


def test_show_counts_positions_through_a_paged_list_of_shards(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("tokenmill.transforms.write.commit.SHARDS_PER_PAGE", 4)
    dataset = build_texts(tmp_path, list("abcdefghij"), shard_tokens=1)
    (shown,) = json.loads(cli("show", dataset.root, "--token", 13, "--context", 0, "--json")[1])["documents"]
    assert dataset["train"].entry.shard_pages
    assert (shown["document"], shown["start"], shown["pieces"][0]["text"]) == (6, 12, "g")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--document", "1k"], "has 23 documents, counted from 0"),
        (["--token", "-1"], "there is no -1"),
        (["--split", "test"], 'no split "test"'),
        (["--limit", "-1"], "negative"),
    ],
)
def test_show_names_a_place_that_does_not_exist(cli, pythia, words, message):
    status, out, err = cli("show", pythia.root, *words)
    assert status and not out and message in err


@pytest.mark.parametrize("words", [[], ["--token", 80], ["--json"]])
def test_corpus_text_stays_text_on_the_terminal(cli, hostile, words):
    status, out, _ = cli("show", hostile.root, *words)
    assert status == 0 and out.replace("\n", "").isprintable()
    assert ("\\u009b31m" if "--json" in words else "\\x1b[2J\\x1b]0;title\\x07\\x9b31m\\r\\u202e") in out


def test_corpus_text_stays_text_in_the_page(cli, hostile, tmp_path):
    assert cli("report", hostile.root, "--out", tmp_path / "r.html")[0] == 0
    page = Page(tmp_path / "r.html")
    assert not {"script", "img", "link", "a"} & set(page.tags) and page.tags.count("style") == 1
    assert not {"src", "href", "onerror"} & page.attributes and "url(" not in page.source
    # In the table of sources; and as a sample's source, id and text.
    assert page.text.count(MARKUP + "\\x1b[2J") == 4 and "<b>out" in page.text
    assert page.source.replace("\n", "").isprintable()


def test_the_report_has_the_datasets_figures(cli, pythia, tmp_path):
    assert cli("report", pythia.root, "--out", tmp_path / "r.html")[0] == 0
    page, train = Page(tmp_path / "r.html"), pythia["train"].entry
    assert f"<b>train</b></td><td>23</td><td>{train.tokens:,}</td><td>{train.text_bytes:,}</td>" in page.source
    assert re.search(r"empty[^%]*13\.85%held_out_copy[^%]*13\.85%", page.text)
    plots = re.findall(r"<svg.*?</svg>", page.source)
    assert [sum(map(int, re.findall(r": (\d+) document", plot))) for plot in plots] == [23, 23, 1, 1]
    assert re.findall(r'class="marked"[^>]*>([^<]*)', page.source) == [" café"]
    assert all(Dataset.open(pythia.root, n).manifest.fingerprint[:16] in page.text for n in (1, 2))
    assert "<|endoftext|>held out" in page.text


def test_a_plot_of_some_shards_says_so(cli, pythia, tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "SURVEYED_SHARDS", 2)
    cli("report", pythia.root, "--out", tmp_path / "r.html")
    assert f"train: bytes per token (2 of {pythia['train'].entry.shard_count} shards)" in Page(tmp_path / "r.html").text


def test_a_report_replaces_only_a_report(cli, hostile, tmp_path):
    mine = write(tmp_path / "mine.html", b"<p>mine")
    assert [cli("report", hostile.root, "--out", tmp_path / name)[0] for name in ("r", "r", mine)] == [0, 0, 2]
    assert mine.read_bytes() == b"<p>mine"


def test_help_and_info_import_nothing_heavy(hostile):
    code = "import sys; from tokenmill.cli.main import main; main(['info', sys.argv[1]]); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code, hostile.root], capture_output=True, text=True, check=True
    ).stdout
    assert "tokenmill.cli.commands.show" in loaded.split() and not {"numpy", "pyarrow", "apache_beam"} & set(
        loaded.split()
    )


@pytest.mark.slow
def test_a_terminal_that_lacks_a_character_gets_its_escape(pythia):
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    shown = subprocess.run([TOKENMILL, "show", pythia.root], capture_output=True, env=environment, check=True).stdout
    assert rb"\U0001f415" in shown
