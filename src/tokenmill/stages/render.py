"""Render: turn each conversation into its document's text, with the dataset's chat template."""

from tokenmill.formats.batching import bad_row_error, place_of
from tokenmill.schemas.batch import BadRow, Rendered, Rendering, TextBatch
from tokenmill.schemas.conversation import encode_conversation
from tokenmill.schemas.errors import InputError
from tokenmill.schemas.keys import hash_texts
from tokenmill.schemas.source import Source
from tokenmill.stages.conversations import turns_to_score
from tokenmill.stages.stage import Stage
from tokenmill.storage import urls
from tokenmill.storage.dataset.versions import read_listed
from tokenmill.tokenization import bounded
from tokenmill.tokenization.chat.finding import setup_of
from tokenmill.tokenization.chat.setup import ChatSetup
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
        from tokenmill.tokenization.chat.renderer import render_all

        source = self.sources[batch.origin.source]
        rows = [
            (row, encode_conversation(conversation), turns_to_score(conversation, self.score))
            for row, conversation in enumerate(batch.conversations)
            if conversation and batch.texts[row]
        ]
        try:
            results = bounded.call(render_all, self._setup(), rows, self.max_document_bytes)
        except bounded.OverLimit as error:
            raise InputError(f"{place_of(batch, error.step or 0, source)}: the chat template {error}.") from None
        texts, bad = list(batch.texts), dict(batch.bad)
        renderings: list[Rendering | None] = [None] * len(texts)
        for (row, data, _), result in zip(rows, results, strict=True):
            if isinstance(result, tuple):
                texts[row], renderings[row] = result
                continue
            texts[row], bad[row] = "", BadRow(None, str(result), data[:1000].decode(errors="ignore"))
            if len(bad) > self.max_bad_rows:
                raise bad_row_error(place_of(batch, row, source), str(result), self.max_bad_rows)
        rendered = batch.with_texts(texts, bad=bad, conversations=None)
        return rendered.replace(rendered=Rendered(renderings, hash_texts(rendered.utf8), batch.text_bytes))

    def _setup(self) -> ChatSetup:
        tokenizer, chat = self.tokenizer, self.tokenizer.entry.chat
        assert chat
        sources = {urls.base_name(file.path): read_listed(tokenizer.root, file) for file in chat.files}
        codec = tokenizer.load().with_controls
        return setup_of(sources, chat.variables, codec, tokenizer.entry.bos_id, tokenizer.allow_special)
