"""Find each document's words, by which it is compared with held-out texts whatever the tokenizer."""

from collections.abc import Iterable
from typing import Self

from tokenmill.schemas.batch import TextBatch
from tokenmill.schemas.markup import parse_template
from tokenmill.schemas.source import Source
from tokenmill.stages.stage import Stage


class FindWords(Stage, frozen=True, kw_only=True):
    template_fields: dict[str, tuple[str, ...]]
    """For each source with a template, its fields in order. The template's own words say nothing about a document."""

    @classmethod
    def for_sources(cls, sources: Iterable[Source]) -> Self:
        # The fields are not the text where they hold token ids, or a function has changed it.
        templates = {each.name: each.template for each in sources if not (each.source_tokenizer or each.apply)}
        parsed = {name: parse_template(template) for name, template in templates.items() if template}
        return cls(template_fields={name: tuple(field for _, field in each if field) for name, each in parsed.items()})

    def columns(self, source: Source) -> tuple[str, ...]:
        return self.template_fields.get(source.name, ())

    def apply(self, batch: TextBatch) -> TextBatch:
        # Numba takes a while to import, and commands that only list the stages do without it.
        from tokenmill.overlap.words import words_of

        texts = batch.utf8
        if fields := self.template_fields.get(batch.origin.source):
            rows = zip(texts, *(batch.columns[name] for name in fields), strict=True)
            texts = [text and b" ".join(map(_utf8, values)) for text, *values in rows]
        return batch.replace(words=words_of(texts))


def _utf8(value: object) -> bytes:
    return (value if isinstance(value, bytes) else str(value).encode()).replace(b"\0", b"")
