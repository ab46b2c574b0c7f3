"""Texts within the size limit that would cost a tokenizer too much memory are refused."""

import subprocess
import sys

import apache_beam as beam
import pytest
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.testing.util import assert_that, equal_to
from tokenization_support import path_of

from tokenmill.pipelines import pin_tokenizer
from tokenmill.schemas import InputError
from tokenmill.transforms import AttachByteLengths, BatchTexts, CleanText, Tokenize, Unbatch

from support import ROOT


def tokenize(folder, name, text, limit):
    tokenizer = pin_tokenizer(path_of(name), str(folder))
    with beam.Pipeline(options=PipelineOptions(["--runner=FnApiRunner"])) as pipeline:
        batches = pipeline | beam.Create([text]) | BatchTexts() | CleanText() | Tokenize(tokenizer, limit)
        documents = batches | AttachByteLengths(tokenizer) | Unbatch()
        assert_that(documents | beam.Map(lambda document: document.text), equal_to([text]))


@pytest.mark.parametrize(("name", "text", "size"), [("t5", "\ufdfa" * 10, 330), ("pythia", "\U0001d160" * 10, 120)])
def test_a_text_that_normalization_takes_past_the_limit_is_refused(tmp_path, name, text, size):
    tokenize(tmp_path, name, text, size)
    with pytest.raises(InputError, match=f"has {size} bytes .* limit of {size - 1} bytes.*--max-document-bytes"):
        tokenize(tmp_path, name, text, size - 1)


@pytest.mark.parametrize("name", ["gpt2", "pythia"])
def test_a_tokenizer_that_does_not_expand_a_text_takes_it(tmp_path, name):
    tokenize(tmp_path, name, "\ufdfa" * 10, 30)


def test_one_word_of_a_unigram_model_may_have_half_of_the_limit(tmp_path):
    tokenize(tmp_path, "t5", "a" * 50 + "\n" + "b" * 49, 100)
    tokenize(tmp_path, "gpt2", "a" * 100, 100)
    with pytest.raises(InputError, match=r"has a word of 51 bytes.* 50 bytes.*--max-document-bytes to 102"):
        tokenize(tmp_path, "t5", "a " + "b" * 51, 100)


@pytest.mark.slow
def test_old_tokenizers_gets_a_fifth_of_the_limit(tmp_path):
    from overlays import with_old_tokenizers

    program = (
        "import sys; sys.path += sys.argv[2:]; from test_costly_texts import tokenize; "
        "tokenize(sys.argv[1], 'gpt2', 'a' * 20, 100); tokenize(sys.argv[1], 'gpt2', 'a' * 21, 100)"
    )
    command = [sys.executable, "-c", program, tmp_path, ROOT / "tests", ROOT / "tests" / "tokenization"]
    error = subprocess.run(command, env=with_old_tokenizers(), capture_output=True, text=True, check=False).stderr
    assert "has 21 bytes. tokenizers 0.2x needs 5 times the memory, so its limit for one document is 20 bytes" in error
