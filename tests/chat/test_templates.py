"""The kinds of chat template: where their turns are found, and which are refused."""

import json

import pytest
from chat_support import TEMPLATE, chat

from tokenmill.formats.conversations import conversation_json, fields_beside
from tokenmill.schemas import Source
from tokenmill.schemas.conversation import decode_conversation
from tokenmill.tokenization.chat.failures import Allowance, TemplateFailure
from tokenmill.tokenization.chat.renderer import Renderer
from tokenmill.tokenization.chat.sandbox import Template
from tokenmill.tokenization.chat.setup import DEFAULT, ChatSetup, RowSettings

LOOP = "{% for m in messages %}"
TAGGED = "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}!{% endgeneration %}{% else %}{{ m.content }}"
KINDS = {
    "a header and a closer": (TEMPLATE, ["B<|stop|>", "D<|stop|>"]),
    "generation tags": (LOOP + TAGGED + "{% endif %}{% endfor %}", ["B!</s>", "D!</s>"]),
    "tags that leave the closer out": (
        LOOP + TAGGED + "{% endif %}<|stop|>{% endfor %}",
        ["B!<|stop|>", "D!<|stop|>"],
    ),
    "nothing after the last turn": (
        LOOP + "<|{{ m.role }}|>{{ m.content }}{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}",
        ["B<|user|>", "D<|user|>"],
    ),
    "no closer on the last turn": (
        LOOP + "{{ m.role }}:{{ m.content }}{{ '<|stop|>' if not loop.last or add_generation_prompt }}{% endfor %}"
        "{{ 'assistant:' if add_generation_prompt }}",
        ["B<|stop|>", "D<|stop|>"],
    ),
    "contents as lists of parts": (
        LOOP + "{{ m.role }}:{% for part in m.content %}{{ part.text }}{% endfor %}</s>{% endfor %}",
        ["B</s>", "D</s>"],
    ),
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


def rendered(source, record, *allowed):
    names = ("start", "stop", "user", "assistant", "tool", "result", "end_result", "end_call")
    setup = ChatSetup(
        sources=((DEFAULT, source.encode()),),
        variables=b'{"eos_token": "</s>"}',
        special=("</s>", *(f"<|{name}|>" for name in names)),
        markers=(),
        allow_special=(),
        bos="",
        loses_space=False,
    )
    settings = Source(name="a", paths=("a",), chat_field="messages")
    values = dict.fromkeys(fields_beside(settings)) | record
    conversation = decode_conversation(conversation_json(values, settings, is_columnar=False))
    return Renderer(setup).render(conversation, RowSettings(None, Allowance(allowed), 10**6))


def turns(source, record, *allowed):
    document = rendered(source, record, *allowed)
    edges = zip(document.scored[::2], document.scored[1::2], strict=True)
    return [document.text.encode()[start:stop].decode() for start, stop in edges]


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
        (LOOP + "{{ m.content if m.role != 'system' }}</s>{% endfor %}", chat("A", "B", system="S"), "write a system"),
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


def calling(arguments, remark=None, *more):
    call = {"id": "call_1", "function": {"name": "tide", "arguments": arguments}}
    return {"messages": [*chat("A")["messages"], {"role": "assistant", "content": remark, "tool_calls": [call]}, *more]}


def with_calls(arguments):
    return TEMPLATE.replace("call.function | tojson", arguments)


RESULT = {"role": "tool", "content": "14:10 <|result|>", "tool_call_id": "call_1"}
ANSWER = {"role": "assistant", "content": "At two."}


@pytest.mark.parametrize("given", [{"port": "Brest", "padding": None}, '{"port": "Brest"}'])
@pytest.mark.parametrize(
    "written", ["call.function.arguments | tojson", "'' + call.function.arguments", "call.function.arguments"]
)
def test_arguments_reach_the_template_in_the_form_that_it_needs(given, written):
    assert turns(with_calls(f"call.function.name ~ ({written})"), calling(given)) == ['tide{"port": "Brest"}<|stop|>']


def test_a_null_that_the_tool_requires_stays_and_a_bare_tool_gets_its_wrapper():
    tool = {"name": "tide", "parameters": {"properties": {"port": {}, "other": None}, "required": ["port"]}}
    text = rendered(TEMPLATE, calling({"port": None, "other": None}) | {"functions": [tool]}).text
    del tool["parameters"]["properties"]["other"]
    assert json.dumps([{"type": "function", "function": tool}]) in text
    assert '"arguments": {"port": null}' in text


def test_ids_are_shortened_for_a_template_that_insists():
    source = with_calls("raise_exception('9') if call.id | length != 9 else call.function.name ~ '#' ~ call.id")
    source = source.replace("{{ message.content }}", "{{ message.content }}{{ message.tool_call_id }}")
    text = rendered(source, calling({}, None, RESULT)).text
    assert text.count(text.partition("#")[2][:9]) == 2


def test_a_call_ends_in_the_token_that_opens_its_result():
    source = KINDS["nothing after the last turn"][0].replace(
        "{% endfor %}", "{% for c in m.tool_calls %}{{ c.function.name }}<|end_call|>{% endfor %}{% endfor %}"
    )
    assert turns(source, calling({})) == ["tide<|end_call|><|tool|>"]
    assert turns(source, calling({}, None, RESULT, ANSWER)) == ["tide<|end_call|><|tool|>", "At two.<|user|>"]


def test_a_result_inside_the_turn_is_not_scored():
    source = (
        LOOP + "{% if m.role != 'tool' %}{{ '<|start|>' ~ m.role if loop.first or loop.previtem.role != 'tool' }}"
        "{% for c in m.tool_calls %}{{ c.function | tojson }}<|result|>{% endfor %}"
        "{% if loop.nextitem and loop.nextitem.role == 'tool' %}{{ loop.nextitem.content }}<|end_result|>{% endif %}"
        "{{ m.content }}{{ '<|stop|>' if m.content }}{% endif %}{% endfor %}"
        "{{ '<|start|>assistant' if add_generation_prompt and messages[-1].role != 'tool' }}"
    )
    call = '{"name": "tide", "arguments": {"a": "<|result|>"}}<|result|>'
    assert turns(source, calling({"a": "<|result|>"}, None, RESULT, ANSWER)) == [call, "At two.<|stop|>"]
    assert turns(source, calling({"a": "<|result|>"}, "Wait.", RESULT)) == [call, "Wait.<|stop|>"]


def with_content(content):
    return TEMPLATE.replace("message.content", content)


def reasoned(*contents):
    record = chat(*contents)
    return {
        "messages": [each | {"thinking": "Hm."} if each["role"] == "assistant" else each for each in record["messages"]]
    }


@pytest.mark.parametrize(
    ("source", "record", "part"),
    [
        (TEMPLATE, reasoned("A", "B"), "reasoning"),
        (with_content("message.content.split('</think>')[-1]"), chat("A", "<think>Hm.</think>B"), "reasoning"),
        (with_content("message.content if not message.tool_calls"), calling({}, "Wait."), "remarks"),
        (with_content("message.content[:12]"), chat("A question that is long", "B"), "text"),
        (with_content("message.content if message.role != 'system'"), chat("A", "B", system="S"), "system"),
        (TEMPLATE.replace("if tools", "if false"), chat("A", "B", tools=[{"name": "tide"}]), "tools"),
        (TEMPLATE, chat("A", "B", documents=[{"text": "Tides."}]), "documents"),
        (
            TEMPLATE + "{{ documents | length if documents }}",
            chat("A", "B", documents=[{"text": "Tides."}]),
            "documents",
        ),
        (TEMPLATE, chat("A", "B", chat_template_kwargs={"effort": "high"}), "effort"),
        (TEMPLATE, chat("A", "B", system="S") | {"system": "Another"}, "system"),
    ],
)
def test_what_a_template_leaves_out_is_refused_until_it_is_allowed(source, record, part):
    with pytest.raises(TemplateFailure) as refusal:
        turns(source, record)
    assert f"--allow-unused {part} " in refusal.value.cure
    assert len(turns(source, record, part)) == 1


def test_earlier_reasoning_is_counted_only_if_the_template_writes_the_last():
    source = with_content("(message.reasoning_content if loop.last) ~ message.content")
    assert turns(source, reasoned("A", "B", "C", "D")) == ["B<|stop|>", "Hm.D<|stop|>"]
    assert rendered(source, reasoned("A", "B", "C", "D")).remarks == ["earlier_reasoning"]
    with pytest.raises(TemplateFailure, match="leaves out the reasoning of message 1"):
        turns(TEMPLATE, reasoned("A", "B", "C"))


def test_a_text_that_the_template_only_escapes_or_respaces_is_not_left_out():
    for content in ("message.content | tojson(true)", "message.content | replace('\\n', ' ')"):
        assert turns(with_content(content), chat('é\n"a"', "b\nü"))


def test_a_rows_variable_may_change_the_header():
    source = TEMPLATE.replace("assistant\n", "assistant\n{{ mode }}")
    source = source.replace("{{ message.content }}", "{{ mode if message.role == 'assistant' }}{{ message.content }}")
    record = chat("A", "B", chat_template_kwargs='{"mode": "fast:"}')
    assert "fast:B" in rendered(source, record).text and turns(source, record) == ["B<|stop|>"]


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
