"""From a conversation to its document's text, with what the later stages need to encode and to mask it."""

import re
from collections.abc import Mapping
from functools import cache
from itertools import accumulate, pairwise

from tokenmill.schemas.batch import Rendering
from tokenmill.schemas.conversation import Conversation
from tokenmill.storage import urls
from tokenmill.storage.dataset.versions import read_listed
from tokenmill.tokenization.chat.control_tokens import Disguise, pattern_of
from tokenmill.tokenization.chat.finding import DEFAULT, TOOL_USE
from tokenmill.tokenization.chat.sandbox import Template, TemplateFailure
from tokenmill.tokenization.chat.turns import Turns
from tokenmill.tokenization.codec import Codec
from tokenmill.tokenization.pinning import PinnedTokenizer

_renderers: dict[tuple[object, ...], "Renderer"] = {}


def renderer_of(tokenizer: PinnedTokenizer) -> "Renderer":
    """The process's one Renderer for a dataset's template."""
    entry, chat = tokenizer.entry, tokenizer.entry.chat
    assert chat
    codec = tokenizer.load().with_controls
    if (key := (codec, entry.bos_id, *chat.files, *chat.variables.items())) not in _renderers:
        sources = {urls.base_name(file.path): read_listed(tokenizer.root, file) for file in chat.files}
        _renderers[key] = Renderer(sources, chat.variables, codec, entry.bos_id, tokenizer.allow_special)
    return _renderers[key]


class Renderer:
    """Renders conversations for one tokenizer.

    Args:
        sources: The templates, by the names of their files.
        variables: The special tokens' spellings, by the names under which a template reads them.
        codec: The tokenizer, loaded so that it takes every control token's spelling for its id.
        bos_id: The dataset's BOS.
        allow_special: The control tokens that a message may hold too.

    Raises:
        TemplateFailure: The template is not valid, or the assistant's turns cannot be found in what it writes.
    """

    def __init__(
        self,
        sources: Mapping[str, bytes],
        variables: Mapping[str, str],
        codec: Codec,
        bos_id: int,
        allow_special: tuple[str, ...],
    ) -> None:
        controls = codec.control_tokens
        self._control, typed = pattern_of(controls), set(controls) - set(allow_special)
        self._typed = pattern_of(typed, cut_off=True)
        eos = variables.get("eos_token", "")

        def turns_of(name: str) -> Turns:
            return Turns(Template(sources[name].decode(), variables), self._control, eos, name == TOOL_USE)

        self._turns = turns_of(DEFAULT)
        # A fault in the template for tools matters only once a row has tools.
        self._turns_with_tools = cache(lambda: turns_of(TOOL_USE) if TOOL_USE in sources else self._turns)
        bos = next((token for token in controls if codec.special[token] == bos_id), None)
        self._bos = bos if bos and self._turns.sample.text.startswith(bos) else ""
        self.writes_bos = bool(self._bos)
        """Whether the template starts each conversation with the dataset's BOS."""
        # A reader takes a space at the start of a document for the dummy prefix, so the text has to do without it.
        spelt = codec.spell(codec.encode([f"{self._bos} a"])[0]).decode(errors="replace")
        self._loses_space = bool(self._bos) and codec.dummy_prefix and spelt.endswith(f"{self._bos} a")

    def render(self, conversation: Conversation, scored: list[int], limit: int) -> tuple[str, Rendering]:
        """Return the document's text and its Rendering, in which the messages at the indices `scored` are.

        Raises:
            TemplateFailure: The template fails, or does not show where those messages are.
        """
        finder = self._turns_with_tools() if conversation.tools else self._turns
        text, turns = finder.render(conversation, limit)
        controls = None
        if self._may_spell_controls(conversation):
            controls = self._written_controls(text, Disguise(conversation, self._typed), finder, limit)
        if not text.startswith(self._bos):
            raise TemplateFailure(f"the chat template starts other conversations with {self._bos}, and not this one")
        lead = self._bos + " " * (self._loses_space and text.startswith(" ", len(self._bos)))
        wanted = set(scored)
        spans = [(start, stop) for message, start, stop in turns if message in wanted and start < stop]
        if missing := wanted - {message for message, _, _ in turns}:
            raise TemplateFailure(f"the chat template writes no turn for message {min(missing)}")
        text = text[len(lead) :]
        edges = [max(edge - len(lead), 0) for span in spans for edge in span]
        if not text.isascii():
            edges = list(accumulate(len(_utf8(text[start:stop])) for start, stop in pairwise([0, *edges])))
            if 4 * len(text) > limit and len(_utf8(text)) > limit:
                raise TemplateFailure(f"its text is larger than the limit of {limit:,} bytes for one document")
        if not edges:
            raise TemplateFailure("the chat template writes nothing for the assistant's turns")
        return text, Rendering(lead, edges, controls)

    def _may_spell_controls(self, conversation: Conversation) -> bool:
        if conversation.tools or any(len(message) > 2 for message in conversation.messages):
            return True
        return any(self._typed.search(message["content"]) for message in conversation.messages)

    def _written_controls(
        self, text: str, disguise: Disguise, finder: Turns, limit: int
    ) -> list[tuple[int, int]] | None:
        """Where the template itself wrote control tokens. None if all that the text has are its own."""
        if not disguise.spellings:
            return None
        disguised = finder.render(disguise.conversation, 32 * limit)[0]
        pieces = list(map(disguise.undo, re.split(f"({self._control.pattern})", disguised)))
        if "".join(pieces) != text:
            raise TemplateFailure(
                f"a message spells {disguise.spellings[0]}, and the chat template does not treat that as plain text. "
                "If messages are meant to hold that control token, give --allow-special"
            )
        return list(pairwise(accumulate(map(len, pieces))))[::2]


def _utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise TemplateFailure("the chat template writes a lone surrogate") from None
