"""Makes each of the assistant's turns end in a control token, so that the model learns to stop.

Most templates close a turn with one. Where they do not, the model stops at the token that opens the next turn, as with
GLM. After the last turn, that token is added. Where a template has no such token either, the EOS is added.
"""

import re
from functools import cached_property

from tokenmill.tokenization.chat.failures import TemplateFailure
from tokenmill.tokenization.chat.probes import EXCHANGE, WITH_CALL
from tokenmill.tokenization.chat.sandbox import Stretch
from tokenmill.tokenization.chat.turns import Input, Marked, Turns

# A turn's last control token is looked for among this many of its last characters.
_TAIL = 200


class Stops:
    """Ends the turns of one template.

    Args:
        turns: Finds the turns.
        control: Matches the spelling of any control token.
        eos: The spelling of the EOS, or an empty string.
    """

    def __init__(self, turns: Turns, control: re.Pattern[str], eos: str) -> None:
        self._turns = turns
        self._eos = eos if control.fullmatch(eos) else ""
        self._ending = re.compile(rf"({control.pattern})\s*\Z")
        self._following = re.compile(rf"\s*({control.pattern})")
        probe = turns.find(turns.probe(EXCHANGE * 2))
        earlier = _last_stretch(probe, 1)
        last = _last_stretch(probe, 3)
        # These flags say whether the template itself ends earlier turns, and the last turn, with a control token.
        # Without them, the token that ends a tool call would be taken for the end of the turn.
        self._closes_earlier = bool(earlier and self._ending_of(probe.text, earlier))
        self._closes_last = bool(last and self._ending_of(probe.text, last))
        self._after_answer = self._stop_of(probe, 1)

    def closed(self, given: Input, marked: Marked) -> tuple[Marked, list[int]]:
        """Return the rendering with each turn extended to its stop token, and the messages for which one was added."""
        text = marked.text
        if self._are_closed(given, marked):
            return marked, []
        last_stretches = {turn.message: turn for turn in marked.turns}
        pieces: list[str] = []
        copied = shift = 0
        turns = []
        added = []
        for turn in marked.turns:
            stop = turn.stop
            token = ""
            if "tool_calls" in given.messages[turn.message] and self._awaits_result(text, turn):
                stop += len(self._before_result)
            elif last_stretches[turn.message] is turn:
                stop, token = self._end(given, text, turn)
            turns.append(Stretch(turn.message, turn.start + shift, stop + shift + len(token)))
            if token:
                pieces += [text[copied:stop], token]
                copied = stop
                shift += len(token)
                added.append(turn.message)
        return Marked("".join([*pieces, text[copied:]]), turns), added

    def _are_closed(self, given: Input, marked: Marked) -> bool:
        """A quick test for the usual case, in which each turn is an answer that ends in the usual token."""
        token = self._after_answer
        if not (token and self._closes_earlier and self._closes_last):
            return False
        for message, start, stop in marked.turns:
            if not marked.text.endswith(token, start, stop) or "tool_calls" in given.messages[message]:
                return False
        return True

    def _end(self, given: Input, text: str, turn: Stretch) -> tuple[int, str]:
        """Where a turn ends in the text, and the token to add there, if any."""
        is_last = turn.message == len(given.messages) - 1
        closes = self._closes_last if is_last else self._closes_earlier
        if closes and self._ending_of(text, turn):
            return turn.stop, ""
        following = self._following.match(text, turn.stop)
        if following:
            return following.end(), ""
        usual = self._after_call if "tool_calls" in given.messages[turn.message] else self._after_answer
        return turn.stop, usual if is_last and usual else self._eos

    def _awaits_result(self, text: str, turn: Stretch) -> bool:
        """Whether a call's stop token comes right after its tags, as it may where the result follows in the turn."""
        token = self._before_result
        return bool(token) and text.startswith(token, turn.stop) and not text.endswith(token, turn.start, turn.stop)

    @cached_property
    def _before_result(self) -> str:
        """The token that ends a call which has no result yet, in a template that closes its turns."""
        try:
            probe = self._turns.find(self._turns.probe(WITH_CALL[:2], with_tools=True))
        except TemplateFailure:
            return ""
        turn = _last_stretch(probe, 1)
        if turn is None or not self._closes_last:
            return ""
        ending = self._ending_of(probe.text, turn)
        following = self._following.match(probe.text, turn.stop)
        return following[1] if following and ending != self._after_answer else ending

    def _ending_of(self, text: str, turn: Stretch) -> str:
        match = self._ending.search(text, max(turn.start, turn.stop - _TAIL), turn.stop)
        return match[1] if match else ""

    def _stop_of(self, probe: Marked, message: int) -> str:
        """The token at which the model stops in a probe's turn that another message follows."""
        turn = _last_stretch(probe, message)
        if turn is None:
            return ""
        if self._closes_earlier:
            return self._ending_of(probe.text, turn)
        following = self._following.match(probe.text, turn.stop)
        return following[1] if following else ""

    @cached_property
    def _after_call(self) -> str:
        try:
            return self._stop_of(self._turns.find(self._turns.probe(WITH_CALL, with_tools=True)), 1)
        except TemplateFailure:
            return self._after_answer


def _last_stretch(marked: Marked, message: int) -> Stretch | None:
    return next((turn for turn in reversed(marked.turns) if turn.message == message), None)
