"""Parsing inverts what a family's template writes for a call, whatever its values hold."""

import json
import random
import re

import pytest

from tests.coordinator.text.chat.test_chat_templates import (
    ASK,
    THINKERS,
    TURN_ENDS,
    call,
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
DSML_V4 = [tag.replace("function_", "tool_") for tag in DSML]
DSML_V41 = [tag.replace("function_", "").replace("DSML｜", "DSML｜ ") for tag in DSML]
XTML = ["<|open|>", "<|close|>", "<|sep|>", "<|open|>tools<|sep|>", "<|close|>call<|sep|>"]
XTML += ['<|open|>call tool="write" index="1"<|sep|>', "<|close|>argument<|sep|>"]
XTML += [
    "<|close|>response<|sep|>",
    *(f'<|open|>argument key="{k}" type="string"<|sep|>' for k in KEYS),
]
DEEPSEEK = [f"<｜tool▁{s}▁{edge}｜>" for s in ["call", "calls"] for edge in ["begin", "end"]]
DEEPSEEK += ["<｜tool▁sep｜>", "```", "```json"]
MISTRAL = ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]", *JSON]
MINIMAX = ["<minimax:tool_call>", "</minimax:tool_call>", '<invoke name="write">', "</invoke>"]
MINIMAX += ["</parameter>", "</parameter>\n", *(f'<parameter name="{key}">' for key in KEYS)]
KIMI = [f"<|tool_{s}_{edge}|>" for s in ["call", "calls_section"] for edge in ["begin", "end"]]
KIMI += ["<|tool_call_argument_begin|>", "functions.write:0", *JSON]
GEMMA = ['<|"|>', '<|"|>', "<|tool_call>", "<tool_call|>", "call:write{", "path:", ",", "null"]
GEMMA += ["<|channel>thought", "<channel|>"]
HARMONY = [
    f"<|{s}|>" for s in ["start", "channel", "constrain", "message", "end", "call", "return"]
]
HARMONY += ["assistant", "commentary", "final", " to=functions.write", *JSON]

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
        r'</｜DSML｜ ?parameter>\s*<｜DSML｜ ?parameter name="([\w-]+)"',
        r"parameter>\s*</｜DSML｜ ?invoke>.*<｜DSML｜ ?invoke[^>]*>\s*<｜DSML｜ ?parameter",
    ),
    "xtml": (
        r'argument<\|sep\|>\s*<\|open\|>argument key="([\w-]+)"',
        r"argument<\|sep\|>\s*<\|close\|>call.*call tool=[^>]*>\s*<\|open\|>argument",
    ),
    "mimo": (
        r"</parameter>\s*<parameter=([\w-]+)>",
        r"</parameter>\s*</function>.*<tool_call>\s*<function=\w+>\s*<parameter=",
    ),
    "minimax": (
        r'</parameter>\s*<parameter name="([\w-]+)"',
        r"</parameter>\s*</invoke>.*<invoke[^>]*>\s*<parameter",
    ),
}
# The same for any string in Gemma's arguments, and for the keys there, which have no quotes.
GEMMA_STRING = r'<\|"\|>\s*[,}\]]'
GEMMA_KEY = r'^(\s|["}]|<\|"\|>)|\s$|:|tool_call|channel'
FORMATS = {
    "deepseek_v32": (DSML, "dsml"),
    "deepseek_v4": (DSML_V4, "dsml"),
    "deepseek_v41": (DSML_V41, "dsml"),
    "deepseekv3": (DEEPSEEK, None),
    "deepseekv3_v5": (DEEPSEEK, None),
    "gemma4_v10": (GEMMA, None),
    "glm4": (["<|assistant|>", "\nwrite\n", *JSON], None),
    "glm4_7": (GLM, "glm"),
    "glm4moe": (GLM, "glm"),
    "glm5_3": (GLM, "glm"),
    "glm5_3_flash": (GLM, "glm"),
    "gptoss": (HARMONY, None),
    "kimi_k2": (KIMI, None),
    "kimi_k3": (XTML, "xtml"),
    "llama3_1": (["<|python_tag|>", ";", *JSON], None),
    "mimo": (QWEN, "mimo"),
    "minimax_m2": (MINIMAX, "minimax"),
    "ministral": (MISTRAL, None),
    "mistral_lists": (MISTRAL, None),
    "mistral_medium_3_5": (MISTRAL, None),
    "nemotron_3_super": (QWEN, "qwen"),
    "qwen2_5": (["<tool_call>", "</tool_call>", *JSON], None),
    "qwen3": (["<tool_call>", "</tool_call>", *JSON], None),
    "qwen3_5_think": (QWEN, "qwen"),
    "qwen3_coder": (QWEN, "qwen"),
    "qwen3_coder_next": (QWEN, "qwen"),
    "smollm2": (["<tool_call>", "</tool_call>", *JSON], None),
}
BUILT_IN = ["deepseek_v32", "deepseek_v4", "deepseek_v41", "kimi_k3"]
ENDS = TURN_ENDS | dict.fromkeys(BUILT_IN, "<｜end▁of▁sentence｜>")
ENDS |= {
    "kimi_k2": "<|im_end|>",
    "kimi_k3": "<|end_of_msg|>",
    "mimo": "<|im_end|>",
    "minimax_m2": "[e~[",
    "ministral": "</s>",
    "mistral_lists": "</s>",
    "smollm2": "<|im_end|>",
}


class Calls:
    """Draws tools, and calls that obey their schemas."""

    def __init__(self, name):
        self.rng = random.Random(name)
        self.tags, self.family = FORMATS[name]

    def text(self, is_key=False):
        pools = [self.tags, self.tags, PLAIN, PLAIN, THINK]
        while True:
            count = self.rng.randrange(9)
            text = "".join(self.rng.choice(self.rng.choice(pools)) for _ in range(count))
            if self.tags is not GEMMA or not re.search(GEMMA_KEY if is_key else GEMMA_STRING, text):
                return text

    def value(self, kind):
        rng = self.rng
        return {
            "string": self.text,
            "integer": lambda: rng.choice([0, -7, 2**70]),
            "number": lambda: rng.choice([3, -0.5, 1e-7, 1e30]),
            "boolean": lambda: rng.random() < 0.5,
            "null": lambda: None,
            "array": lambda: [self.text(), *rng.choice([[], [1, None], [[self.text()]]])],
            "object": lambda: {self.text(is_key=True): self.text(), "k": [True]},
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
    if name in BUILT_IN:
        (folder / "config.json").write_text(json.dumps({"model_type": name}))
    else:
        source = install(name, folder, mention_tools=name != "smollm2")
    if name in {*BUILT_IN, "glm4", "kimi_k2", "ministral", "smollm2"}:
        return lambda requests: [prompt for _, [prompt] in run(folder, requests)]
    return lambda requests: [reference(source, request) for request in requests]


@pytest.mark.parametrize("name", FORMATS)
def test_random_calls_come_back_whole(name, tmp_path):
    draw, render = Calls(name), renderer(name, tmp_path)
    requests, answered = [], []
    for _ in range(ROUNDS):
        tools = [draw.tool(tool) for tool in NAMES]
        count = 1 if name in {"gptoss", "llama3_1"} else draw.rng.randint(1, 3)
        calls = [draw.call(i, *draw.rng.choice(tools)) for i in range(count)]
        request = {
            "messages": [ASK],
            "tools": [{"type": "function", "function": function} for function, _ in tools],
            "chat_template_kwargs": {"date_string": "1 Jan 2025"},
        }
        answer = say("assistant", "", tool_calls=calls)
        if name in {*THINKERS, *BUILT_IN[1:], "ministral"}:
            request["chat_template_kwargs"]["enable_thinking"] = True
            answer["reasoning_content"] = "Hm."
        requests.append(request)
        answered.append(request | {"messages": [ASK, answer], "add_generation_prompt": False})

    outputs, close = [], "<channel|>" if name == "gemma4_v10" else "</think>"
    for prompt, whole in zip(render(requests), render(answered), strict=True):
        # This one's prompt opens a think block that its history leaves out.
        start = prompt.removesuffix("<think>\n") if name == "deepseekv3" else prompt
        assert whole.startswith(start)
        output = whole.removeprefix(start)
        outputs.append(output[: output.rindex(ENDS[name])] if ENDS.get(name) else output)
        if name == "deepseekv3":
            outputs[-1] = "</think>" + outputs[-1]
        elif f"Hm.{close}" in output.replace("\n", "") and output.count(close) == 1:
            outputs[-1] = outputs[-1].replace(close, draw.rng.choice(["", close]))

    results = drive(tmp_path, zip(requests, map(draw.pieces, outputs), strict=True))
    for request, output, (ok, fields) in zip(answered, outputs, results, strict=True):
        assert ok
        _, reasoning, content, *calls = fields
        answer = request["messages"][-1]
        expected = [entry["function"] for entry in answer["tool_calls"]]
        assert calls[::2] == [function["name"] for function in expected], output
        # As text, since Python takes True and 1 to be equal. Gemma's template sorts the keys.
        found, given = (
            [json.dumps(json.loads(text), sort_keys=name == "gemma4_v10") for text in texts]
            for texts in [calls[1::2], [function["arguments"] for function in expected]]
        )
        assert found == given, output
        assert (reasoning, content) == (answer.get("reasoning_content", ""), ""), output


def test_values_that_minimax_m3_nests_come_back_whole(tmp_path):
    draw, source = Calls("minimax_m2"), install("minimax_m3", tmp_path)
    rng, keys = draw.rng, [*KEYS, "item", "invoke"]

    def typed(depth, definitions):
        """A value, and a schema that tells each of its types."""
        kind = rng.choice(["string", "integer", "number", "boolean", *["array", "object"] * depth])
        schema = {"type": kind}
        if kind == "array":
            item, schema["items"] = typed(depth - 1, definitions)
            value = [item] * rng.randrange(3)
        elif kind == "object":
            entries = {k: typed(depth - 1, definitions) for k in rng.sample(keys, rng.randrange(4))}
            value = {key: entry[0] for key, entry in entries.items()}
            schema["properties"] = {key: entry[1] for key, entry in entries.items()}
        else:
            value = rng.choice([draw.text(), "1"]) if kind == "string" else draw.value(kind)
        name = f"Type{len(definitions)}"
        definitions[name] = schema
        return value, rng.choice([schema, {"anyOf": [{"$ref": f"#/$defs/{name}"}]}])

    jobs, expected = [], []
    for _ in range(ROUNDS):
        definitions = {}
        value, schema = typed(3, definitions)
        parameters = {"properties": {"v": schema}, "$defs": definitions}
        tool = {"type": "function", "function": {"name": "write", "parameters": parameters}}
        request = {"messages": [ASK], "tools": [tool]}
        calls = [call("write", {"v": value})] * 2
        answer = say("assistant", "So.", tool_calls=calls, reasoning_content="Hm.")
        whole = reference(
            source, request | {"messages": [ASK, answer], "add_generation_prompt": False}
        )
        output = whole.removeprefix(reference(source, request)).removesuffix("[e~[\n")
        jobs.append((request, draw.pieces(output)))
        expected.append(["Hm.", "So.", *["write", calls[0]["function"]["arguments"]] * 2])
    assert [fields[1:] for _, fields in drive(tmp_path, jobs)] == expected


def test_harmony_text_that_mentions_markers_comes_back_whole(tmp_path):
    draw, source = Calls("gptoss"), install("gptoss", tmp_path)
    request = {"messages": [ASK]}
    prompt = reference(source, request)
    # A text with <|message|> might spell a whole header, which no parser can tell from a real one.
    texts = [draw.text().replace("<|message|>", "") + "." for _ in range(2 * ROUNDS)]
    pairs = list(zip(texts[::2], (f"{text} So." for text in texts[1::2]), strict=True))
    jobs = []
    for reasoning, content in pairs:
        answer = say("assistant", content, reasoning_content=reasoning)
        whole = reference(source, {"messages": [ASK, answer], "add_generation_prompt": False})
        jobs.append((request, draw.pieces(whole.removeprefix(prompt).removesuffix("<|return|>"))))
    assert [tuple(fields[1:]) for _, fields in drive(tmp_path, jobs)] == pairs
