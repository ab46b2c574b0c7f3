"""SentencePiece's .model files."""

import re
from collections.abc import Iterator

from tokenmill.schemas.keys import Array
from tokenmill.storage import urls
from tokenmill.tokenization.family import Family, Files, import_extra
from tokenmill.tokenization.interface import Vocabulary


class SentencePieceTokenizer:
    def __init__(self, files: Files, allowed: frozenset[str]) -> None:
        processor = import_extra("sentencepiece").SentencePieceProcessor
        self._model = model = processor(model_proto=files["tokenizer.model"])
        ids = range(model.get_piece_size())
        special = frozenset(index for index in ids if model.is_control(index) or model.is_unknown(index))

        def spell(index: int, piece: str) -> bytes:
            if model.is_byte(index):
                return bytes.fromhex(piece[3:5])
            return (piece if index in special else piece.replace("▁", " ")).encode()

        self.vocabulary = Vocabulary(
            pieces=[spell(index, model.id_to_piece(index)) for index in ids],
            special=special,
            unknown_id=model.unk_id(),
            bos_id=model.bos_id() if model.bos_id() >= 0 else None,
            eos_id=model.eos_id() if model.eos_id() >= 0 else None,
        )
        self.definition = _allowing(files["tokenizer.model"], allowed)
        """The model that the library runs. `encode` must add nothing to it, or a fast engine would miss that."""
        if allowed:
            self._model = processor(model_proto=self.definition)

    def normalize(self, text: bytes) -> bytes:
        """The text as the model sees it, with ▁ for each space."""
        return bytes(self._model.normalize(text))

    def encode(self, texts: list[str]) -> Iterator[Array]:
        return (self._model.encode_as_numpy(text) for text in texts)

    def decode(self, ids: Array) -> bytes:
        text: str = self._model.decode(ids.tolist())
        return text.encode()


def _allowing(data: bytes, allowed: frozenset[str]) -> bytes:
    """The model with these control symbols made user-defined ones, which it matches in text.

    The library's protobuf classes need a newer runtime than Beam allows, so this changes the one byte in place:
    a piece is its length and text, perhaps a score (field 2), and its type (field 3), which is 3 for a control symbol.
    """
    for token in allowed:
        piece = rb"(\n[\x80-\xff]*[\x00-\x7f]%s(?:\x15.{4})?\x18)\x03" % re.escape(token.encode())
        data = re.sub(piece, b"\\g<1>\x04", data, count=1, flags=re.DOTALL)
    return data


FAMILY = Family(
    load=SentencePieceTokenizer,
    from_file=lambda url, data: {"tokenizer.model": data} if ".model" in urls.base_name(url).lower() else None,
    description="a SentencePiece .model",
    file_names=("tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    tried_last=True,  # Llama 3's tokenizer.model is a tiktoken rank file.
)
