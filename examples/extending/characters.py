"""A character-level tokenizer. Its .chars file is UTF-8 text, and the nth character in it has the id n."""

from tokenmill.schemas.keys import Array
from tokenmill.tokenization.family import Family, Files
from tokenmill.tokenization.interface import Vocabulary


class CharacterTokenizer:
    def __init__(self, files: Files, allowed: frozenset[str]) -> None:
        self._characters = [*files["tokenizer.chars"].decode(), "<unk>"]
        self._ids = {character: index for index, character in enumerate(self._characters)}
        self._unknown = self._ids["<unk>"]
        self.vocabulary = Vocabulary(
            pieces=[character.encode() for character in self._characters],
            special=frozenset({self._unknown}),
            unknown_id=self._unknown,
        )

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [[self._ids.get(character, self._unknown) for character in text] for text in texts]

    def decode(self, ids: Array) -> bytes:
        return "".join(self._characters[index] for index in ids).encode()


FAMILY = Family(
    load=CharacterTokenizer,
    from_file=lambda url, data: {"tokenizer.chars": data} if url.endswith(".chars") else None,
    description="a .chars file",
    file_names=("tokenizer.chars",),
)
