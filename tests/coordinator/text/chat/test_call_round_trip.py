"""Parsing inverts what a family's template writes for a call, whatever its values hold."""

import json
import random
import re

import pytest

from tests.coordinator.text.chat.test_chat_templates import (
    ASK,
    SHORT_ID_TEMPLATE,
    TURN_ENDS,
    drive,
    install,
    reference,
    run,
    say,
)

ROUNDS = 150
NAMES, KEYS = ["write", "read_2"], ["path", "text", "mode", "a-b"]
PLAIN = ["x", "1", "é😀", " ", "\n", "\n", '"', "'", "\\", "{", "}", "[", "]", "<", ">", "True"]
THINK = ["<think>", "</think>"]
JSON = ['{"name": "write", "arguments": {', '"}}', '"parameters": ']
QWEN = ["<tool_call>", "</tool_call>", "<function=write>", "</function>", "</parameter>"]
QWEN += [f"<parameter={key}>" for key in [*KEYS, "other"]]
QWEN += ["\n</parameter>\n", "</function>\n</tool_call>", "<tool_call>\n<function=write>\n"]
GLM = ["<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
GLM += ["</arg_value>", "<tool_call>write", *(f"<arg_key>{k}</arg_key><arg_value>" for k in KEYS)]
DSML = ["<｜DSML｜function_calls>", "</｜DSML｜function_calls>", '<｜DSML｜invoke name="write">']
DSML += ["</｜DSML｜invoke>", "</｜DSML｜parameter>", "</｜DSML｜parameter>", "｜DSML｜"]
DSML += [f'<｜DSML｜parameter name="{key}" string="true">' for key in KEYS]
DEEPSEEK = [f"<｜tool▁{s}▁{edge}｜>" for s in ["call", "calls"] for edge in ["begin", "end"]]
DEEPSEEK += ["<｜tool▁sep｜>", "```", "```json"]
MISTRAL = ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]", *JSON]

# A string that has the first pattern spells the end of itself and the start of a key, and one that
# has the second the end of its call and the start of another. No parser can tell those apart.
AMBIGUOUS = {
    "qwen": (
        r"\n</parameter>\s*\n<parameter=([\w-]+)>\n",
        r"</parameter>\s*</function>.*<tool_call>\s*<function=\w+>\s*<parameter=",
    ),
    "glm": (
        r"</arg_value>\s*<arg_key>([^<\n]+)</arg_key>\s*<arg_value>",
        r"</arg_value>\s*</tool_call>.*<tool_call>[^<\n]+\s*<arg_key>",
    ),
    "dsml": (
        r'</｜DSML｜parameter>\s*<｜DSML｜parameter name="([\w-]+)"',
        r"</｜DSML｜parameter>\s*</｜DSML｜invoke>.*<｜DSML｜invoke[^>]*>\s*<｜DSML｜parameter",
    ),
}
FORMATS = {
    "deepseek_v32": (DSML, "dsml"),
    "deepseekv3": (DEEPSEEK, None),
    "deepseekv3_v5": (DEEPSEEK, None),
    "glm4": (["<|assistant|>", "\nwrite\n", *JSON], None),
    "glm4_7": (GLM, "glm"),
    "glm4moe": (GLM, "glm"),
    "llama3_1": (["<|python_tag|>", ";", *JSON], None),
    "mistral_lists": (MISTRAL, None),
    "mistral_medium_3_5": (MISTRAL, None),
    "qwen2_5": (["<tool_call>", "</tool_call>", *JSON], None),
    "qwen3": (["<tool_call>", "</tool_call>", *JSON], None),
    "qwen3_5_think": (QWEN, "qwen"),
    "qwen3_coder": (QWEN, "qwen"),
}
# Stand-ins for the templates that trl does not ship.
OWN_TEMPLATES = {
    "mistral_lists": SHORT_ID_TEMPLATE,
    "glm4": "[gMASK]{{ tools | tojson }}{% for m in messages %}<|{{ m.role }}|>{{ m.metadata }}\n"
    "{{ m.content }}{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}",
}
ENDS = TURN_ENDS | {"deepseek_v32": "<｜end▁of▁sentence｜>", "mistral_lists": "</s>"}


class Calls:
    """Draws tools, and calls that obey their schemas."""

    def __init__(self, name):
        self.rng = random.Random(name)
        self.tags, self.family = FORMATS[name]

    def text(self):
        pools = [self.tags, self.tags, PLAIN, PLAIN, THINK]
        count = self.rng.randrange(9)
        return "".join(self.rng.choice(self.rng.choice(pools)) for _ in range(count))

    def value(self, kind):
        rng = self.rng
        return {
            "string": self.text,
            "integer": lambda: rng.choice([0, -7, 2**70]),
            "number": lambda: rng.choice([3, -0.5, 1e-7, 1e30]),
            "boolean": lambda: rng.random() < 0.5,
            "null": lambda: None,
            "array": lambda: [self.text(), *rng.choice([[], [1, None], [[self.text()]]])],
            "object": lambda: {self.text(): self.text(), "k": [True]},
        }[kind]()

    def schema(self, kinds, definitions):
        """One of the ways to allow just these types."""
        each = [{"type": kind} for kind in kinds]
        plain = each[0] if len(each) == 1 else {"type": kinds}
        name = f"Type{len(definitions)}"
        definitions[name] = plain
        pointer = {"$ref": f"#/$defs/{name}"}
        ways = [plain, plain, pointer, {"allOf": [pointer, {"title": "T"}]}]
        return self.rng.choice([*ways, {"anyOf": each}, {"oneOf": each}])

    def tool(self, name):
        rng = self.rng
        pool = ["string"] * 6 + ["integer", "number", "boolean", "null", "array", "object"]
        kinds = {
            key: sorted(set(rng.sample(pool, rng.choice([1, 1, 2]))))
            for key in rng.sample(KEYS, rng.randrange(len(KEYS) + 1))
        }
        definitions = {}
        parameters = {
            "type": "object",
            "properties": {key: self.schema(kinds[key], definitions) for key in kinds},
            "required": [key for key in kinds if rng.random() < 0.5],
            "$defs": definitions,
        }
        if rng.random() < 0.5:
            parameters["additionalProperties"] = False
        return {"name": name, "description": "", "parameters": parameters}, kinds

    def is_ambiguous(self, text, kinds, parameters, given):
        if self.family is None:
            return False
        if len(kinds) > 1 and (text == "True" or is_json(text)):
            return True
        key, call = AMBIGUOUS[self.family]
        is_open = "additionalProperties" not in parameters
        return re.search(call, text, re.DOTALL) or any(
            other not in given and (is_open or other in parameters["properties"])
            for other in re.findall(f"(?={key})", f"\n{text}\n")
        )

    def call(self, index, function, kinds):
        parameters, arguments = function["parameters"], {}
        for key in self.rng.sample(list(kinds), len(kinds)):
            if key not in parameters["required"] and self.rng.random() < 0.3:
                continue
            while True:
                arguments[key] = value = self.value(self.rng.choice(kinds[key]))
                if not isinstance(value, str):
                    break
                if not self.is_ambiguous(value, kinds[key], parameters, arguments):
                    break
        text = json.dumps(arguments, ensure_ascii=False)
        function = {"name": function["name"], "arguments": text}
        return {"id": f"{index:09}", "type": "function", "function": function}

    def pieces(self, text):
        cuts = sorted(self.rng.choices(range(len(text)), k=self.rng.choice([0, 5, len(text)])))
        return [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def is_json(text):
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def renderer(name, folder):
    """transformers, unless only Anyshard can put the messages in the template's form."""
    if name == "deepseek_v32":
        (folder / "config.json").write_text('{"model_type": "deepseek_v32"}')
    else:
        source = install(name, folder, OWN_TEMPLATES.get(name))
    if name in {"deepseek_v32", "glm4"}:
        return lambda requests: [prompt for _, [prompt] in run(folder, requests)]
    return lambda requests: [reference(source, request) for request in requests]


@pytest.mark.parametrize("name", FORMATS)
def test_random_calls_come_back_whole(name, tmp_path):
    draw, render = Calls(name), renderer(name, tmp_path)
    requests, answered = [], []
    for _ in range(ROUNDS):
        tools = [draw.tool(tool) for tool in NAMES]
        count = 1 if name == "llama3_1" else draw.rng.randint(1, 3)
        calls = [draw.call(i, *draw.rng.choice(tools)) for i in range(count)]
        request = {
            "messages": [ASK],
            "tools": [{"type": "function", "function": function} for function, _ in tools],
            "chat_template_kwargs": {"date_string": "1 Jan 2025"},
        }
        answer = say("assistant", "", tool_calls=calls)
        if name in {"glm4_7", "qwen3", "qwen3_5_think"}:
            answer["reasoning_content"] = "Hm."
        requests.append(request)
        answered.append(request | {"messages": [ASK, answer], "add_generation_prompt": False})

    outputs = []
    for prompt, whole in zip(render(requests), render(answered), strict=True):
        # This one's prompt opens a think block that its history leaves out.
        start = prompt.removesuffix("<think>\n") if name == "deepseekv3" else prompt
        assert whole.startswith(start)
        output = whole.removeprefix(start)
        outputs.append(output[: output.index(ENDS[name])] if ENDS.get(name) else output)
        if name == "deepseekv3":
            outputs[-1] = "</think>" + outputs[-1]
        elif "Hm." in output and output.count("</think>") == 1 and draw.rng.random() < 0.5:
            outputs[-1] = outputs[-1].replace("</think>", "")

    results = drive(tmp_path, zip(requests, map(draw.pieces, outputs), strict=True))
    for request, output, (ok, fields) in zip(answered, outputs, results, strict=True):
        assert ok
        _, reasoning, content, *calls = fields
        answer = request["messages"][-1]
        expected = [entry["function"] for entry in answer["tool_calls"]]
        assert calls[::2] == [function["name"] for function in expected], output
        # As text, since Python takes True and 1 to be equal.
        arguments = [json.dumps(json.loads(text), ensure_ascii=False) for text in calls[1::2]]
        assert arguments == [function["arguments"] for function in expected], output
        assert (reasoning, content) == (answer.get("reasoning_content", ""), ""), output
