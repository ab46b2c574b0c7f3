"""Recovers a stored conversation's Rendering from its tokens, for a dataset that carries it without its row."""

import numpy as np

from tokenmill.reader import Dataset, Document
from tokenmill.schemas.batch import Rendering
from tokenmill.schemas.markup import marker_pairs
from tokenmill.schemas.recipe import Recipe
from tokenmill.schemas.tokenizer_entry import ChatEntry
from tokenmill.tokenization.chat.control_tokens import pattern_of
from tokenmill.tokenization.chat.finding import stored_setup
from tokenmill.tokenization.pinning import PinnedTokenizer


def difference_in_rendering(donor: Dataset, recipe: Recipe, tokenizer: PinnedTokenizer) -> str | None:
    """Name what would give a conversation another text or other scored turns in a new dataset, if anything would."""
    old = donor.manifest.tokenizer
    new = tokenizer.entry
    if not old.chat or not new.chat:
        return "chat template"
    stored = donor.manifest.recipe
    pairs = {
        "chat template": ([file.sha256 for file in old.chat.files], [file.sha256 for file in new.chat.files]),
        "EOS": (old.chat.variables.get("eos_token"), new.chat.variables.get("eos_token")),
        "BOS": (_written_bos(old.chat), _written_bos(new.chat)),
        "dummy prefix": (old.dummy_prefix, new.dummy_prefix),
        "--template-variable": (list(stored.get("template_variable") or ()), list(recipe.template_variable or ())),
        "--score": (stored.get("score"), recipe.score),
        "--unscored-span": (marker_pairs(stored.get("unscored_span")), marker_pairs(recipe.unscored_span)),
    }
    return next((name for name, (before, after) in pairs.items() if before != after), None)


def _written_bos(chat: ChatEntry) -> str | None:
    return chat.variables.get("bos_token") if chat.writes_bos else None


class StoredRenderings:
    """Gives the Renderings of a donor's conversations, for a tokenizer that has no `difference_in_rendering`."""

    def __init__(self, donor: Dataset, tokenizer: PinnedTokenizer) -> None:
        self._setup = setup = stored_setup(tokenizer, None)
        assert tokenizer.entry.chat
        self._bos = setup.bos if tokenizer.entry.chat.writes_bos else ""
        self._control = pattern_of((*setup.special, *setup.markers))
        self._has_eos = donor.manifest.has_eos
        self._pieces: list[bytes | None] = donor.vocabulary["bytes"].to_pylist()

    def of(self, document: Document, text: str) -> Rendering:
        """The Rendering of a document whose tokens spell `text`."""
        own = slice(1, len(document.tokens) - self._has_eos)
        tokens = document.tokens[own]
        offsets = np.concatenate([[0], np.cumsum(document.byte_lengths[own], dtype=np.int64)])
        changes = np.flatnonzero(np.diff(document.text_mask[own], prepend=False, append=False))
        lead = self._bos
        if lead and self._setup.loses_space and (self._pieces[tokens[0]] or b"").startswith(b" "):
            lead += " "
        # A spelling that one token covers is a control token. One that several spell was typed into a message.
        token_at = dict(zip(offsets[:-1].tolist(), tokens.tolist(), strict=True))
        controls = [(0, len(self._bos))] if self._bos else []
        is_any_typed = False
        characters = size = 0
        for match in self._control.finditer(text):
            size += len(text[characters : match.start()].encode())
            characters = match.start()
            if size in token_at and self._pieces[token_at[size]] == match[0].encode():
                controls.append((len(lead) + match.start(), len(lead) + match.end()))
            else:
                is_any_typed = True
        return Rendering(lead, offsets[changes].tolist(), controls if is_any_typed else None)
