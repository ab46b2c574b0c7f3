"""The settings of an export."""

from typing import TYPE_CHECKING, Annotated, Literal

from tokenmill.schemas.registry import EXPORT_FORMATS
from tokenmill.schemas.settings import Positive, Settings, Word, about

if TYPE_CHECKING:
    ExportFormat = str
else:
    ExportFormat = Literal[*EXPORT_FORMATS]


class Export(Settings, frozen=True, kw_only=True):
    """A copy of the dataset in another tool's format."""

    format: Annotated[ExportFormat, about("The format to write.")]
    out: Annotated[Word, about("The folder to write to.", "DIR")]
    name: Annotated[Word | None, about("The dataset's name, in formats whose file names hold one.", "NAME")] = None
    eos_token: Annotated[Word | None, about("The EOS, where one is needed and none is declared.", "S")] = None
    sequence_length: Annotated[
        Positive | None, about("For hf and mds: rows of this many tokens. hf packs conversations whole.")
    ] = None
    skip_long: Annotated[
        bool | None, about("For hf with --sequence-length: leave out longer conversations, and say how many.")
    ] = None
    tokenizer_name: Annotated[Word | None, about("For datatrove: what nanotron calls the tokenizer.", "NAME")] = None
    discard_mask: Annotated[bool | None, about("Export to a format that cannot hold the dataset's mask.")] = None
    discard_mixture: Annotated[
        bool | None, about("Export to a format that cannot follow the recipe's weights, repeats or phases.")
    ] = None
    discard_fields: Annotated[bool | None, about("With --sequence-length, do without the kept fields.")] = None
    discard_words: Annotated[bool | None, about("Export a word stream to a format that cannot hold its words.")] = None
