"""From a conversation to its document's text, with what the later stages need to encode and to mask it."""

import re
from functools import cache, lru_cache
from itertools import accumulate, pairwise

from tokenmill.schemas.batch import Rendering
from tokenmill.schemas.conversation import Conversation, decode_conversation
from tokenmill.tokenization import bounded
from tokenmill.tokenization.chat.control_tokens import Disguise, pattern_of
from tokenmill.tokenization.chat.sandbox import Template, TemplateFailure
from tokenmill.tokenization.chat.setup import DEFAULT, TOOL_USE, ChatSetup
from tokenmill.tokenization.chat.turns import Turns


def writes_bos(setup: ChatSetup) -> bool:
    """Whether the template starts each conversation with the dataset's BOS. Raises TemplateFailure."""
    return _renderer_of(setup).writes_bos


def render_all(
    setup: ChatSetup, rows: list[tuple[int, bytes, list[int]]], limit: int
) -> list[tuple[str, Rendering] | TemplateFailure]:
    """Render conversations, each given as its row's number, its JSON and the messages to score."""
    renderer = _renderer_of(setup)
    results: list[tuple[str, Rendering] | TemplateFailure] = []
    for row, data, scored in rows:
        bounded.begin_step(row)
        try:
            results.append(renderer.render(decode_conversation(data), scored, limit))
        except TemplateFailure as failure:
            results.append(failure.with_traceback(None))
    return results


@lru_cache(8)
def _renderer_of(setup: ChatSetup) -> "Renderer":
    return Renderer(setup)


class Renderer:
    """Renders conversations for one tokenizer.

    Raises:
        TemplateFailure: The template is not valid, or the assistant's turns cannot be found in what it writes.
    """

    def __init__(self, setup: ChatSetup) -> None:
        controls, sources, variables = setup.controls, dict(setup.sources), dict(setup.variables)
        allow_special = setup.allow_special
        self._control, typed = pattern_of(controls), set(controls) - set(allow_special)
        self._typed = pattern_of(typed, cut_off=True)
        eos = variables.get("eos_token", "")

        def turns_of(name: str) -> Turns:
            return Turns(Template(sources[name].decode(), variables), self._control, eos, name == TOOL_USE)

        self._turns = turns_of(DEFAULT)
        # A fault in the template for tools matters only once a row has tools.
        self._turns_with_tools = cache(lambda: turns_of(TOOL_USE) if TOOL_USE in sources else self._turns)
        bos = setup.bos
        self._bos = bos if bos and self._turns.sample.text.startswith(bos) else ""
        self.writes_bos = bool(self._bos)
        """Whether the template starts each conversation with the dataset's BOS."""
        self._loses_space = bool(self._bos) and setup.loses_space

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
