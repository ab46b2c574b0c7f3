"""All that rendering needs to know of a dataset, in a form that a helper process can take without the tokenizer."""

import msgspec

DEFAULT, TOOL_USE = "chat_template.jinja", "chat_template_tool_use.jinja"


class ChatSetup(msgspec.Struct, frozen=True, kw_only=True):
    sources: tuple[tuple[str, bytes], ...]
    """The templates, by the names of their files."""
    variables: tuple[tuple[str, str], ...]
    """The special tokens' spellings, by the names under which a template reads them."""
    controls: tuple[str, ...]
    """The special tokens that a template may write."""
    allow_special: tuple[str, ...]
    """The control tokens that a message may hold too."""
    bos: str
    """The spelling of the dataset's BOS, or an empty string if it has none."""
    loses_space: bool
    """Whether a reader would take a space after the BOS for the dummy prefix, so that the text must do without it."""
