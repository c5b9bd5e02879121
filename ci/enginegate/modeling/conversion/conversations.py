"""The conversations on which two chat templates are compared."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jinja2
from jinja2 import meta, nodes

Message = Mapping[str, Any]

_GIVEN_TO_EVERY_TEMPLATE = re.compile(
    r"messages|tools|documents|add_generation_prompt|raise_exception|strftime_now|\w+_token|\w+_special_tokens"
)
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")
"""transformers adds this tag to Jinja. It prints nothing of its own."""
_SWITCH_TEXT = "Quiet harbour"
_LONG_TALK_ROUNDS = 12
_LONG_MESSAGE_SENTENCES = 400


@dataclass(frozen=True)
class Conversation:
    """All that a chat template is given."""

    messages: tuple[Message, ...]
    generation_prompt: bool = True
    """End with the words that open the assistant's reply."""
    tools: tuple[Mapping[str, Any], ...] = ()
    switches: Mapping[str, Any] = field(default_factory=dict)
    """The template's own variables, such as `enable_thinking`."""
    portable: bool = True
    """False for a form that servers refuse or rewrite, each in its own way."""

    @property
    def is_plain(self) -> bool:
        """Whether it has only turns of text, and asks for a reply. Any chat API takes such a one."""
        only_text = all(set(message) == {"role", "content"} for message in self.messages)
        return only_text and self.generation_prompt and not self.tools and not self.switches

    def simpler(self) -> Iterator["Conversation"]:
        """This conversation with one thing taken out."""
        if self.tools:
            yield replace(self, tools=self.tools[:-1])
        if self.switches:
            yield replace(self, switches={})
        if len(self.messages) > 1:
            for count in (2, 1):  # two at a time keep the roles alternating
                for start in range(len(self.messages)):
                    if rest := self.messages[:start] + self.messages[start + count :]:
                        yield replace(self, messages=rest)

    def __str__(self) -> str:
        parts = [json.dumps(self.messages, ensure_ascii=False)]
        if self.tools:
            parts.append(f"with the tools {', '.join(tool['function']['name'] for tool in self.tools)}")
        parts += [f"with {name}={json.dumps(value)}" for name, value in self.switches.items()]
        if not self.generation_prompt:
            parts.append("with add_generation_prompt=false")
        return " ".join(parts)

    def __len__(self) -> int:
        """How many things it holds."""
        return len(self.messages) + len(self.tools) + len(self.switches)


def _turn(role: str, content: Any, **fields: Any) -> Message:
    return {"role": role, "content": content, **fields}


def _tool(name: str, description: str, **properties: Mapping[str, Any]) -> Mapping[str, Any]:
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def _call(call_id: str, name: str, **arguments: Any) -> Mapping[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


_SYSTEM = _turn("system", "Be brief.")
_ASK = _turn("user", "Name a river.")
_REPLY = _turn("assistant", "The Nile.")
_ASK_AGAIN = _turn("user", "And a lake?")
_TOOLS = (
    _tool(
        "get_depth",
        "How deep a river is, if it's > 0 m & known.",
        river={"type": "string", "description": "Its name, such as Rhône."},
        unit={"type": "string", "description": "The unit.", "enum": ["m", "ft"]},
    ),
    _tool("get_tide", "The next tide.", hours={"type": "integer", "description": "How far to look ahead."}),
)
# Mistral's templates take only ids of nine letters and digits.
_CALLS = (_call("call00001", "get_depth", river="Rhône", unit="m"), _call("call00002", "get_tide", hours=6))
_TOOL_WITH_EVERY_TYPE = _tool(
    "book_trip",
    "Books a boat.",
    stops={"type": "array", "description": "Where to land.", "items": {"type": "string"}},
    boat={"type": "object", "description": "Which one.", "properties": {"seats": {"type": "integer"}}},
    budget={"type": "number", "description": "The most to pay.", "default": 9.5},
    meals={"type": "boolean", "description": "Whether to eat on board."},
    note={"type": ["string", "null"], "description": "Anything else."},
)
_CALL_WITH_EVERY_TYPE = _call(
    "call00003", "book_trip", stops=["Arles", "Lyon"], boat={"seats": 2}, budget=9.5, meals=True, note=None
)
_CALL = _turn("assistant", "", tool_calls=list(_CALLS[:1]))
_RESULT = _turn("tool", '{"depth": 11}', tool_call_id="call00001", name="get_depth")
_SECOND_RESULT = _turn("tool", "At noon.", tool_call_id="call00002", name="get_tide")
_AWKWARD_CONTENTS = (
    "  Two\n\nlines \n",
    "<b>\"Tom\" & 'Ann'</b> \\n {{ x }} é 漢 \U0001f600",
    "Go /no_think",
    "Go /think",
)

PLAINEST = Conversation((_ASK,))


def conversations(templates: Sequence[str], render: Callable[[Conversation], object]) -> list[Conversation]:
    """The conversations for these templates. `render` is the reference's, which decides what is fair to ask."""
    parsed = list(_parsed(templates))
    found = [*_talks(), *_with_tools(), *_unusual()]
    for role in _roles(parsed):
        found.append(Conversation((_ASK, _REPLY, _turn(role, "At noon.")), portable=False))
        found.append(Conversation((_turn(role, "Be brief."), _ASK), portable=False))
    # What a template that does not know these three forms makes of them is an accident, which no copy need match.
    in_parts = Conversation((_turn("user", [{"type": "text", "text": "Name a river."}]),), portable=False)
    if "'text'" not in str(render(in_parts)):
        found.append(in_parts)
    no_content = Conversation((_ASK, {**_CALL, "content": None}), portable=False)
    prompt = str(render(no_content))
    if "get_depth" in prompt and "None" not in prompt:
        found.append(no_content)
    arguments = '{"hours": 6}'
    as_text = {**_CALLS[1], "function": {"name": "get_tide", "arguments": arguments}}
    text_arguments = Conversation((_ASK, {**_CALL, "tool_calls": [as_text]}), portable=False)
    if arguments in str(render(text_arguments)):
        found.append(text_arguments)
    for name, values in _switches(parsed).items():
        found += _with_switch(name, values, render)
    return [*found, *(replace(conversation, generation_prompt=False) for conversation in found)]


def _talks() -> Iterator[Conversation]:
    for start in ((), (_SYSTEM,)):
        for turns in ((_ASK,), (_ASK, _REPLY), (_ASK, _REPLY, _ASK_AGAIN), (_ASK, _REPLY, _ASK_AGAIN, _REPLY)):
            yield Conversation((*start, *turns))
    for content in _AWKWARD_CONTENTS:
        yield Conversation((_turn("user", content),))
        yield Conversation((_turn("system", content), _ASK))
        yield Conversation((_ASK, _turn("assistant", content), _ASK_AGAIN))
    yield Conversation((*(_ASK, _REPLY) * _LONG_TALK_ROUNDS, _ASK_AGAIN))


def _with_tools() -> Iterator[Conversation]:
    both_calls = _turn("assistant", "", tool_calls=list(_CALLS))
    for start in ((), (_SYSTEM,)):
        yield Conversation((*start, _ASK), tools=_TOOLS)
        for turns in (
            (_CALL,),
            (_CALL, _RESULT),
            ({**_CALL, "content": "Let me look."}, _RESULT),
            (_CALL, _RESULT, _REPLY, _ASK_AGAIN),
            (both_calls, _RESULT, _SECOND_RESULT),
        ):
            yield Conversation((*start, _ASK, *turns), tools=_TOOLS)
    yield Conversation((_ASK, _CALL, _RESULT))


def _unusual() -> Iterator[Conversation]:
    thought = "It is long."
    in_a_field = {**_REPLY, "reasoning_content": thought, "thinking": thought}
    in_the_text = _turn("assistant", f"<think>\n{thought}\n</think>\n\nThe Nile.")
    for messages in (
        (_SYSTEM,),
        (_ASK, _ASK_AGAIN),
        (_REPLY, _ASK),
        (_ASK, _REPLY, _SYSTEM, _ASK_AGAIN),
        (_turn("developer", "Be brief."), _ASK),
        (_turn("system", ""), _turn("user", "")),
        ({**_ASK, "name": "Ann"},),
        (_turn("user", "Row on. " * _LONG_MESSAGE_SENTENCES),),
        (_ASK, in_a_field),
        (_ASK, in_a_field, _ASK_AGAIN),
        (_ASK, in_the_text),
        (_ASK, in_the_text, _ASK_AGAIN),
    ):
        yield Conversation(messages, portable=False)
    for call in (_CALL_WITH_EVERY_TYPE, _call("call00004", "get_time")):
        yield Conversation((_ASK, {**_CALL, "tool_calls": [call]}), portable=False)
    for tool in (_TOOL_WITH_EVERY_TYPE, _tool("get_time", "The time of day.")):
        yield Conversation((_ASK,), tools=(tool,), portable=False)
    documents = [{"title": "Rivers", "text": "The Nile is long."}]
    yield Conversation((_ASK,), switches={"documents": documents}, portable=False)


def _with_switch(name: str, values: Iterable[Any], render: Callable[[Conversation], object]) -> Iterator[Conversation]:
    """A variable that the reference prints is given a text. Any other is switched on and off."""
    for plain in (PLAINEST, Conversation((_SYSTEM, _ASK, _REPLY, _ASK_AGAIN)), Conversation((_ASK,), tools=_TOOLS)):
        is_printed = _SWITCH_TEXT in str(render(replace(plain, switches={name: _SWITCH_TEXT})))
        usual = [_SWITCH_TEXT] if is_printed else [True, False]
        for value in (*usual, *values):
            yield replace(plain, switches={name: value})


@dataclass(frozen=True)
class _Template:
    """A template's syntax tree, and the variables that it does not set itself."""

    tree: nodes.Template
    undeclared: set[str]


def _parsed(templates: Iterable[str]) -> Iterator[_Template]:
    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    for template in templates:
        source = _GENERATION_TAG.sub("", template)
        try:
            # The search folds the constants of its tree, so it gets a tree of its own.
            yield _Template(environment.parse(source), meta.find_undeclared_variables(environment.parse(source)))
        except jinja2.TemplateError:  # every conversation will show this
            continue


def _roles(templates: Iterable[_Template]) -> list[str]:
    """The further roles that the templates look for, such as Llama 3's `ipython`."""
    roles = set()
    for template in templates:
        for comparison in template.tree.find_all(nodes.Compare):
            words = {node.value for node in comparison.find_all(nodes.Const) if isinstance(node.value, str)}
            words |= {node.attr for node in comparison.find_all(nodes.Getattr) if node.attr == "role"}
            words |= {node.name for node in comparison.find_all(nodes.Name) if node.name == "role"}
            if "role" in words:
                roles |= words
    return sorted(roles - {"role", "system", "user", "assistant", "tool"})


def _switches(templates: Iterable[_Template]) -> dict[str, list[Any]]:
    """Each variable that a caller may set, with the constants that the templates compare it with."""
    switches: dict[str, list[Any]] = {}
    for template in templates:
        tree = template.tree
        first_uses: dict[str, str] = {}
        for variable in _variables(tree):
            first_uses.setdefault(variable.name, variable.ctx)
        for name in sorted(template.undeclared):
            if first_uses[name] == "load" and not _GIVEN_TO_EVERY_TEMPLATE.fullmatch(name):
                known = switches.setdefault(name, [])
                known += [value for value in _compared_with(name, tree) if value not in known]
    return switches


def _variables(node: nodes.Node) -> Iterator[nodes.Name]:
    """Each use of a variable, in the order in which a template comes to them."""
    if isinstance(node, nodes.Name):
        yield node
    children = (node.node, node.target) if isinstance(node, nodes.Assign) else node.iter_child_nodes()
    for child in children:
        yield from _variables(child)


def _compared_with(name: str, tree: nodes.Template) -> Iterator[Any]:
    for comparison in tree.find_all(nodes.Compare):
        if any(variable.name == name for variable in comparison.find_all(nodes.Name)):
            yield from (constant.value for constant in comparison.find_all(nodes.Const))
