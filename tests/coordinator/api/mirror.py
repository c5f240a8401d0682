"""Shows the conversation that a request has become, by having the template fail with it."""

import json

TEMPLATE = """\
{%- if show %}
    {{- raise_exception({
        "messages": messages,
        "tools": tools,
        "thinks": enable_thinking | default(none),
        "effort": reasoning_effort | default(none),
        "opens_turn": add_generation_prompt,
    } | tojson) }}
{%- endif %}"""


def conversation(web, path, request):
    response = web.post(path, json=request | {"chat_template_kwargs": {"show": True}})
    message = response.json()["error"]["message"]
    assert message.startswith("{"), message
    return json.loads(message)


def chat(web, messages, **fields):
    """The same for a request that is written in Chat's words."""
    return conversation(web, "/v1/chat/completions", {"messages": messages, **fields})


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def parts(*texts, kind="text"):
    return [{"type": kind, "text": text} for text in texts]


def call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def function(name, **fields):
    return {"type": "function", "function": {"name": name, **fields}}
