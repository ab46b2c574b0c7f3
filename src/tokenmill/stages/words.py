"""Find each document's words, by which it is compared with protected texts whatever the tokenizer."""

from collections.abc import Iterable
from typing import Self

import msgspec

from tokenmill.schemas.batch import TextBatch
from tokenmill.schemas.conversation import INSTRUCTING_ROLES, REASONING_KEYS, Conversation
from tokenmill.schemas.markup import parse_template
from tokenmill.schemas.protected import RULE_VERSION
from tokenmill.schemas.source import Source
from tokenmill.stages.stage import Stage


class FindWords(Stage, frozen=True, kw_only=True):
    """A document's own words tell it from others. Its context is the rest of what is trained on: see `words_of`."""

    template_fields: dict[str, tuple[str, ...]]
    """For each source with a template, its fields in order. The template's words say nothing about a document."""
    rule_version: int = RULE_VERSION
    """As a setting, this keeps a part with the words of another rule from being reused."""

    @classmethod
    def for_sources(cls, sources: Iterable[Source]) -> Self:
        template_fields = {}
        for source in sources:
            # The fields are not the text where they hold token ids, or where a function has changed it.
            if source.template and not (source.source_tokenizer or source.apply):
                template_fields[source.name] = tuple(field for _, field in parse_template(source.template) if field)
        return cls(template_fields=template_fields)

    def columns(self, source: Source) -> tuple[str, ...]:
        return self.template_fields.get(source.name, ())

    def apply(self, batch: TextBatch) -> TextBatch:
        # Numba takes a while to import, and commands that only list the stages do without it.
        from tokenmill.overlap.words import words_of

        if fields := self.template_fields.get(batch.origin.source):
            rows = zip(batch.utf8, *(batch.columns[name] for name in fields), strict=True)
            own = [b"\n".join(map(_utf8, values)) if text else b"" for text, *values in rows]
            return batch.replace(words=words_of(own, contexts=batch.utf8))
        if batch.conversations is not None:
            pairs = zip(batch.utf8, batch.conversations, strict=True)
            contexts = [_context_of(conversation) if text and conversation else b"" for text, conversation in pairs]
            return batch.replace(words=words_of(batch.utf8, contexts))
        return batch.replace(words=words_of(batch.utf8))


def _context_of(conversation: Conversation) -> bytes:
    """What a conversation holds besides its `own_text`: instructions, reasoning and the tools on offer."""
    parts = []
    for message in conversation.messages:
        if message["role"] in INSTRUCTING_ROLES:
            parts.append(message.get("content"))
        parts += [message.get(key) for key in REASONING_KEYS]
    if conversation.tools:
        parts.append(msgspec.json.encode(conversation.tools))
    return b"\n".join(_utf8(part) for part in parts if part)


def _utf8(value: object) -> bytes:
    data = value if isinstance(value, bytes) else str(value).encode()
    return data.replace(b"\0", b"")
