"""SentencePiece's .model files."""

from collections.abc import Iterator

from tokenmill.schemas.keys import Array
from tokenmill.storage import urls
from tokenmill.tokenization.families.sentence_piece_proto import CONTROL, MODEL, USER_DEFINED, parse_model
from tokenmill.tokenization.family import Family, Files, files_beside, import_extra
from tokenmill.tokenization.interface import Vocabulary
from tokenmill.tokenization.side_files.sentence_piece_model import ordinary_added, settle, with_special
from tokenmill.tokenization.side_files.settings import SIDE_FILES

_FILE_NAMES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model")


class SentencePieceTokenizer:
    def __init__(self, files: Files, allowed: frozenset[str]) -> None:
        processor = import_extra("sentencepiece").SentencePieceProcessor
        self._model = model = processor(model_proto=files[MODEL])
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
        self.definition = _allowing(files[MODEL], allowed)
        """The model that the library runs. The fast engine is built from it, so `encode` must do nothing more."""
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
    """The model with these control symbols made user-defined ones, which it matches in text."""
    if not allowed:
        return data
    model = parse_model(data)
    for piece in model.pieces:
        if piece.piece in allowed and piece.type == CONTROL:
            piece.type = USER_DEFINED
    return bytes(model.SerializeToString())


def _from_file(url: str, data: bytes) -> Files | None:
    if ".model" not in (name := urls.base_name(url).lower()):
        return None
    return {MODEL: data} | (files_beside(url, *SIDE_FILES) if name in _FILE_NAMES else {})


FAMILY = Family(
    load=SentencePieceTokenizer,
    from_file=_from_file,
    description="a SentencePiece .model",
    file_names=_FILE_NAMES,
    side_files=SIDE_FILES,
    settle=settle,
    with_special=with_special,
    ordinary_added=ordinary_added,
    tried_last=True,  # Llama 3's tokenizer.model is a tiktoken rank file.
)
