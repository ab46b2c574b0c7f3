"""Render: turn each conversation into its document's text, with the dataset's chat template."""

from tokenmill.formats.batching import bad_row_error, place_of
from tokenmill.schemas.batch import BadRow, Rendered, Rendering, TextBatch
from tokenmill.schemas.conversation import encode_conversation
from tokenmill.schemas.keys import hash_texts
from tokenmill.schemas.source import Source
from tokenmill.stages.conversations import turns_to_score
from tokenmill.stages.stage import Stage
from tokenmill.tokenization.pinning import PinnedTokenizer


class Render(Stage, frozen=True, kw_only=True):
    tokenizer: PinnedTokenizer
    sources: dict[str, Source]
    score: str | None
    max_bad_rows: int
    max_document_bytes: int

    def apply(self, batch: TextBatch) -> TextBatch:
        if batch.conversations is None:
            return batch.replace(beside_conversations=True)
        # Jinja takes a while to import, and commands that only list the stages do without it.
        from tokenmill.tokenization.chat.renderer import renderer_of
        from tokenmill.tokenization.chat.sandbox import TemplateFailure

        renderer, texts, bad = renderer_of(self.tokenizer), list(batch.texts), dict(batch.bad)
        renderings: list[Rendering | None] = [None] * len(texts)
        for row, conversation in enumerate(batch.conversations):
            if not (conversation and texts[row]):
                continue
            try:
                turns = turns_to_score(conversation, self.score)
                texts[row], renderings[row] = renderer.render(conversation, turns, self.max_document_bytes)
            except TemplateFailure as failure:
                excerpt = encode_conversation(conversation)[:1000].decode(errors="ignore")
                texts[row], bad[row] = "", BadRow(None, str(failure), excerpt)
                if len(bad) > self.max_bad_rows:
                    place = place_of(batch, row, self.sources[batch.origin.source])
                    raise bad_row_error(place, str(failure), self.max_bad_rows) from None
        rendered = batch.with_texts(texts, bad=bad, conversations=None)
        return rendered.replace(rendered=Rendered(renderings, hash_texts(rendered.utf8), batch.text_bytes))
