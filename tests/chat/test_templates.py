"""The kinds of chat template: where their turns are found, and which are refused."""

import re

import pytest
from chat_support import TEMPLATE, chat

from tokenmill.schemas.conversation import Conversation
from tokenmill.tokenization.chat.sandbox import Template, TemplateFailure
from tokenmill.tokenization.chat.turns import Turns

LOOP = "{% for m in messages %}"
TAGGED = "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}!{% endgeneration %}{% else %}{{ m.content }}"
KINDS = {
    "a header and a closer": (TEMPLATE, ["B<|stop|>", "D<|stop|>"]),
    "generation tags": (LOOP + TAGGED + "{% endif %}{% endfor %}", ["B!", "D!"]),
    "the header in the user's turn": (
        LOOP + "{{ '[' ~ m.content ~ ']' if m.role == 'user' else ' ' ~ m.content ~ eos_token }}{% endfor %}",
        [" B</s>", " D</s>"],
    ),
    "no generation prompt": (LOOP + "{{ m.role }}: {{ m.content }}</s> {% endfor %}", [" B</s>", " D</s>"]),
    "no closer": (
        LOOP + "<|{{ m.role }}|>{{ m.content }}{% endfor %}{{ '<|assistant|>' if add_generation_prompt else '</s>' }}",
        ["B<|user|>", "D</s>"],
    ),
    "reasoning in the last turn only": (
        LOOP + "{{ m.role }}:{{ '<think></think>' if loop.last and m.role != 'user' }}{{ m.content }}</s>{% endfor %}"
        "{{ 'assistant:<think>' if add_generation_prompt }}",
        ["B</s>", "</think>D</s>"],
    ),
    "a header that ends in half of a tag": (
        LOOP + "{{ m.role }}:</think>{{ m.content }}</s>{% endfor %}{{ 'assistant:<think>' if add_generation_prompt }}",
        ["</think>B</s>", "</think>D</s>"],
    ),
    "a loop over indices": (
        "{% for i in range(messages | length) %}{{ messages[i].role }}:{{ messages[i].content }}</s>{% endfor %}",
        ["B</s>", "D</s>"],
    ),
}


def turns(source, record):
    finder = Turns(Template(source, {"eos_token": "</s>"}), re.compile(r"</s>|<\|\w+\|>"), "</s>")
    text, found = finder.render(Conversation(record["messages"], record.get("tools")), 10**6)
    return [text[start:stop] for _, start, stop in found]


@pytest.mark.parametrize("kind", KINDS)
def test_turns_are_found(kind):
    source, expected = KINDS[kind]
    assert turns(source, chat("A", "B", "C", "D")) == expected


def test_a_greeting_is_found_after_what_the_loop_writes_first():
    source = TEMPLATE.replace("in messages %}", "in messages %}{{ 'Preamble' if loop.first }}")
    assert turns(source, {"messages": chat("A", "B", "C", "D")["messages"][1:]}) == ["B<|stop|>", "D<|stop|>"]


CALLING = {
    "messages": [*chat("A")["messages"], {"role": "assistant", "content": "", "tool_calls": [{"name": "天 気"}]}]
}


@pytest.mark.parametrize(
    ("source", "record", "cause"),
    [
        (LOOP + "{{ m.content if m.role != 'system' }}</s>{% endfor %}", chat("A", "B", system="S"), "out message 0"),
        (KINDS["no generation prompt"][0], CALLING, "leaves a tool call out"),
        (KINDS["no generation prompt"][0], chat("A", "B", tools=[{"name": "user"}]), "leaves out the row's tools"),
        (
            LOOP + "{{ m.content }}{{ loop.nextitem.content if m.role == 'assistant' and not loop.last }}{% endfor %}",
            chat("A", "B", "C", "D"),
            "writes the user's message in the assistant's turn",
        ),
        ("{{ messages | length }}{{ messages | map(attribute='content') | join }}", chat("A", "B"), "rewrites earlier"),
        ("{% for m in messages %}", chat("A", "B"), "not valid Jinja"),
    ],
)
def test_what_cannot_be_established_is_an_error(source, record, cause):
    with pytest.raises(TemplateFailure, match=cause):
        turns(source, record)


def run(source):
    return Template(source, {}).run([], None, 10**6).text


def test_the_clock_is_fixed_and_json_is_as_transformers_writes_it():
    source = "{{ strftime_now('%d %b %Y') }} {{ {'b': '<é>', 'a': 1} | tojson }} {{ '{}-{:>2}'.format(1, 2) }}"
    assert run(source) == '01 Jan 2025 {"b": "<é>", "a": 1} 1- 2'


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ ''.__class__.__mro__ }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{% include 'secret' %}", "no loader"),
        ("{{ [1, 2] | random }}", "random"),
        ("{% for i in range(99999) %}{{ 'a' * 99 }}{% endfor %}", "more text"),
    ],
)
def test_the_sandbox_stops_a_hostile_template(source, cause):
    with pytest.raises(TemplateFailure, match=cause):
        run(source)
