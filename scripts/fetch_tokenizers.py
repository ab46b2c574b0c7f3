"""Put the tokenizers that the tests use in the Hugging Face cache, so that no test needs the network."""

import sys
from pathlib import Path

from huggingface_hub import hf_hub_download, model_info, try_to_load_from_cache

from tokenmill.tokenization.families import FAMILIES


def fetch(repository: str) -> None:
    """File by file, since some mirrors of the Hub serve a repository's files and fail to give its snapshot."""
    present = {file.rfilename for file in model_info(repository).siblings or ()}
    # The model comes last, so that it shows that the download is complete.
    for name in (*(name for name in FAMILIES["huggingface"].side_files if name in present), "tokenizer.json"):
        hf_hub_download(repository, name)


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    from support import HUB

    for repository in HUB.values():
        try:
            if not isinstance(try_to_load_from_cache(repository, "tokenizer.json"), str):
                fetch(repository)
        except Exception as error:  # The client's errors have no common base.
            print(f"warning: tests that need {repository} will be skipped: {error}", file=sys.stderr)
