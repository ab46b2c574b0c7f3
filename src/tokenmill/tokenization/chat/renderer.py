"""From a conversation to its document's text, with what the later stages need to encode and to mask it.

`try_templates` and `render_all` run a stranger's template, so call them through `bounded.call`.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from typing import Any

import msgspec

from tokenmill.schemas.conversation import ADDED_STOP, SYSTEM, Conversation, decode_conversation
from tokenmill.tokenization import bounded
from tokenmill.tokenization.chat import probes
from tokenmill.tokenization.chat.control_tokens import ControlTokens, Disguise, pattern_of
from tokenmill.tokenization.chat.failures import TemplateFailure, flags
from tokenmill.tokenization.chat.sandbox import Template
from tokenmill.tokenization.chat.setup import DEFAULT, TOOL_USE, ChatSetup, Document, RowSettings, Trial
from tokenmill.tokenization.chat.unread import check_fields, check_keys
from tokenmill.tokenization.chat.writer import Writer

# Spellings that are meant as one token wherever they are used. <think> and [INST] are plain text in some vocabularies.
_LIKE_CONTROL = re.compile(r"<[|｜][^<>\s]+>|<[^<>\s]+[|｜]>|<(?:start|end)_of_\w+>|<SPECIAL_\d+>|\[\|\w+\|\]")


def try_templates(setup: ChatSetup) -> Trial:
    """Render probe conversations. Raises TemplateFailure if not even a plain exchange can be trained on."""
    return _renderer_of(setup).trial()


def render_all(
    setup: ChatSetup, settings: RowSettings, rows: Mapping[int, bytes]
) -> dict[int, Document | TemplateFailure]:
    """Render a batch's conversations, which are given as JSON by their rows. Raises UnreadKeys."""
    renderer = _renderer_of(setup)
    conversations = {row: decode_conversation(data) for row, data in rows.items()}
    check_keys(conversations, renderer.words, settings.allowance)
    results: dict[int, Document | TemplateFailure] = {}
    for row, conversation in conversations.items():
        bounded.begin_step(row)
        try:
            results[row] = renderer.render(conversation, settings)
        except TemplateFailure as failure:
            results[row] = type(failure)(str(failure), failure.cure)  # A copy holds on to no frames.
        except RecursionError:
            results[row] = TemplateFailure("it is nested too deeply", "Repair the rows with --apply.")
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
        self._setup = setup
        self._sources = dict(setup.sources)
        self._variables: dict[str, Any] = msgspec.json.decode(setup.variables)
        self._control = pattern_of((*setup.special, *setup.markers))
        self._default = self._writer(DEFAULT)
        self._sample = self._default.probe_text(probes.EXCHANGE * 2)
        self._tokens = ControlTokens(setup, self._sample)
        self._bos = setup.bos if self._default.probe_text(probes.EXCHANGE).startswith(setup.bos) else ""

    def _writer(self, name: str) -> Writer:
        template = Template(self._sources[name].decode(), self._variables)
        return Writer(template, self._control, self._variables.get("eos_token", ""), needs_tools=name == TOOL_USE)

    @cached_property
    def _for_tools(self) -> Writer:
        """A fault in the template for tools matters only once a row has tools."""
        return self._writer(TOOL_USE) if TOOL_USE in self._sources else self._default

    def _writers(self) -> list[Writer]:
        with suppress(TemplateFailure):
            return [self._default, self._for_tools]
        return [self._default]

    @cached_property
    def words(self) -> frozenset[str]:
        """The names that the templates hold, among which are the keys that they read."""
        return frozenset().union(*(writer.template.words for writer in self._writers()))

    def trial(self) -> Trial:
        texts = [self._sample]
        with_system = (probes.Shape(SYSTEM), *probes.EXCHANGE)
        with_reasoning = (probes.QUESTION, probes.ANSWER._replace(has_reasoning=True))
        for shapes in (with_system, with_reasoning, probes.WITH_CALL):
            with suppress(TemplateFailure):
                writer = self._for_tools if probes.CALL in shapes else self._default
                texts.append(writer.probe_text(shapes))
        spellings = _LIKE_CONTROL.findall(self._control.sub(" ", " ".join(texts)))
        after_answer = self._sample.partition(probes.text(1))[2].lstrip()
        return Trial(
            writes_bos=bool(self._bos),
            variables=frozenset().union(*(writer.template.names for writer in self._writers())),
            unknown_tokens=list(dict.fromkeys(spellings)),
            unknown_stop=after_answer.startswith(tuple(spellings)),
        )

    def render(self, conversation: Conversation, settings: RowSettings) -> Document:
        """Raises TemplateFailure if the template fails, leaves something out, or does not show where the turns are."""
        writer = self._for_tools if conversation.tools else self._default
        if conversation.unused_fields or conversation.variables:
            check_fields(conversation, writer.template.names, settings)
        written = writer.write(conversation, settings)
        text, turns = written.marked
        scored = written.conversation.scored_turns(settings.score)
        missing = set(scored) - {turn.message for turn in turns}
        if missing:
            raise TemplateFailure(f"the chat template writes no turn for message {min(missing)}")
        controls = None
        spelt = []
        if self._tokens.may_be_typed_in(written.conversation):
            controls = self._written_controls(text, self._tokens.disguise(written.conversation), writer, settings.limit)
            spelt = self._tokens.spelt_in(written.conversation.messages[index]["content"] for index in scored)
        lead = self._lead_of(text)
        text = text[len(lead) :]
        wanted = set(scored)
        spans = [(turn.start, turn.stop) for turn in turns if turn.message in wanted and turn.start < turn.stop]
        edges = [max(edge - len(lead), 0) for span in spans for edge in span]
        if not edges:
            raise TemplateFailure("the chat template writes nothing for the assistant's turns")
        remarks = written.remarks + [ADDED_STOP for message in written.added_stops if message in wanted]
        return Document(text, lead, _in_bytes(text, edges, settings.limit), controls, remarks, spelt)

    def _lead_of(self, text: str) -> str:
        """The start of a rendering that the document's own boundary stands for."""
        if not text.startswith(self._bos):
            raise TemplateFailure(f"the chat template starts other conversations with {self._bos}, and not this one")
        if self._bos and self._setup.loses_space and text.startswith(" ", len(self._bos)):
            return f"{self._bos} "
        return self._bos

    def _written_controls(
        self, text: str, disguise: Disguise, writer: Writer, limit: int
    ) -> list[tuple[int, int]] | None:
        """Return the spans of the control tokens that the template wrote, as opposed to those inside messages.

        Returns None if no message contains one, so that all control tokens in the text are the template's.
        """
        if not disguise.spellings:
            return None
        disguised = writer.text_of(disguise.conversation, 32 * limit)
        pieces = list(map(disguise.undo, re.split(f"({self._control.pattern})", disguised)))
        if "".join(pieces) != text:
            tokens = list(dict.fromkeys(filter(self._control.fullmatch, disguise.spellings)))[:5]
            raise TemplateFailure(
                f"a message spells {disguise.spellings[0]}, and the chat template does not treat that as plain text",
                f"If messages are meant to hold such control tokens, give {flags('--allow-special', sorted(tokens))}.",
            )
        # The pieces are plain text and control tokens in turn.
        return list(pairwise(accumulate(map(len, pieces))))[::2]


def _in_bytes(text: str, edges: list[int], limit: int) -> list[int]:
    """Turn rising offsets in characters into offsets in UTF-8, and check the text's size."""
    if text.isascii():
        return edges
    try:
        *offsets, size = accumulate(len(text[start:stop].encode()) for start, stop in pairwise([0, *edges, len(text)]))
    except UnicodeEncodeError:
        raise TemplateFailure("the chat template writes a lone surrogate") from None
    if size > limit:
        cause = f"its text is larger than the limit of {limit:,} bytes for one document"
        raise TemplateFailure(cause, "Raise --max-document-bytes.")
    return offsets
