"""Open conversations: drop those that cannot be trained on, and let the next stages see what the others say.

A reader gives a conversation as JSON, so the hash that Clean takes of it depends on no template.
"""

from collections import defaultdict

from tokenmill.schemas.batch import TextBatch
from tokenmill.schemas.conversation import ROLES, Conversation, decode_conversation, encode_conversation
from tokenmill.schemas.keys import hash_texts
from tokenmill.schemas.reasons import DropReason
from tokenmill.stages.stage import Stage


class OpenConversations(Stage, frozen=True, kw_only=True):
    sources: tuple[str, ...]
    """Those that hold conversations."""
    nul: str
    score: str | None
    to_train: bool
    """False for conversations that are only kept out of train, such as a benchmark's, which may have no answers."""

    reasons = (
        DropReason("unknown_role", "has a message whose role is not known"),
        DropReason("null_content", "has a message with no content and no tool call"),
        DropReason("nothing_to_score", "has no assistant's turn that says anything"),
    )

    def apply(self, batch: TextBatch) -> TextBatch:
        if batch.origin.source not in self.sources:
            return batch
        count, dropped = len(batch.texts), defaultdict[str, list[int]](list)
        conversations: list[Conversation | None] = [None] * count
        texts, hashes, nul_stripped = [""] * count, batch.identities.copy(), batch.nul_stripped.copy()
        for row in (row for row, data in enumerate(batch.utf8) if data):
            conversation = decode_conversation(batch.utf8[row])
            if self.nul != "keep" and b"\\u0000" in batch.utf8[row]:
                stripped = conversation.with_strings(lambda text: text.replace("\0", ""))
                nul_stripped[row], conversation = stripped != conversation, stripped
            if nul_stripped[row] or any(len(message) > 2 for message in conversation.messages):
                hashes[row : row + 1] = hash_texts([encode_conversation(conversation.essentials())])
            if reason := "nul" if self.nul == "drop" and nul_stripped[row] else self._fault(conversation):
                dropped[reason].append(row)
            else:
                conversations[row], texts[row] = conversation, conversation.own_text()
        batch = batch.with_texts(texts, conversations=conversations, identities=hashes, nul_stripped=nul_stripped)
        for reason, rows in dropped.items():
            batch = batch.drop(rows, reason)
        return batch

    def _fault(self, conversation: Conversation) -> str | None:
        messages = conversation.messages
        if not self.to_train:
            return None if conversation.own_text() else "empty"
        if not all(message["role"] in ROLES for message in messages):
            return "unknown_role"
        if not all("content" in message for message in messages):
            return "null_content"
        scored = (messages[at] for at in turns_to_score(conversation, self.score))
        return None if any(each["content"].strip() or "tool_calls" in each for each in scored) else "nothing_to_score"


def turns_to_score(conversation: Conversation, score: str | None) -> list[int]:
    turns = conversation.scored_turns()
    return turns[-1:] if score == "last" else turns
