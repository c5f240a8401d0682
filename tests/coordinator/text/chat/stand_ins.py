"""Short templates that write what those of the families which trl lacks write."""

# Writes calls as a list and checks their ids, as Mistral's templates of 2024 do.
MISTRAL_LISTS = """\
{%- macro checked(id) %}
    {{- id if id is defined and id | length == 9 else raise_exception("Ids have 9 characters") }}
{%- endmacro %}
{{- tools | tojson }}
{%- for m in messages %}
    {%- if m.tool_calls %}
        {{- "[TOOL_CALLS][" }}
        {%- for c in m.tool_calls %}
            {{- (c.function | tojson)[:-1] + ', "id": "' + checked(c.id) + '"}' }}
            {{- "]</s>" if loop.last else ", " }}
        {%- endfor %}
    {%- elif m.role == "tool" %}
        {{- '[TOOL_RESULTS]{"id": "' + checked(m.tool_call_id) + '"}' + m.content }}
    {%- else %}
        {{- "[INST]" + m.content + "[/INST]" }}
    {%- endif %}
{%- endfor %}"""

# Reads reasoning only from a part of the content, and has the user and the answers take turns.
MINISTRAL = """\
{%- for m in messages if m.role in ["user", "assistant"] and not m.tool_calls %}
    {{- raise_exception("Roles must alternate") if (m.role == "user") != (loop.index is odd) }}
    {{- raise_exception("An answer is empty") if m.role == "assistant" and not m.content }}
{%- endfor %}
{{- tools | tojson }}
{%- for m in messages %}
    {%- for part in ([{"text": m.content}] if m.content is string else m.content) %}
        {{- "[THINK]" + part.thinking + "[/THINK]" if part.type == "thinking" else part.text }}
    {%- endfor %}
    {%- for c in m.tool_calls %}
        {{- "[TOOL_CALLS]" + c.function.name + "[ARGS]" + c.function.arguments | tojson }}
    {%- endfor %}
    {{- "</s>" if m.role == "assistant" else "[/INST]" }}
{%- endfor %}"""

GLM4 = """\
[gMASK]{{ tools | tojson }}{% for m in messages %}<|{{ m.role }}|>{{ m.metadata }}
{{ m.content }}{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"""

# The model learns a tool's name only from the id of its call.
KIMI = """\
{{- tools | tojson }}
{%- for m in messages %}
    {{- "<|im_" + m.role + "|>" }}
    {{- "<think>" ~ m.reasoning_content ~ "</think>" if m.role == "assistant" }}
    {{- "## Return of " + m.tool_call_id + "\\n" if m.role == "tool" }}
    {{- m.content }}
    {%- for c in m.tool_calls %}
        {{- "<|tool_calls_section_begin|>" if loop.first }}
        {{- "<|tool_call_begin|>" + c.id + "<|tool_call_argument_begin|>" }}
        {{- c.function.arguments | tojson + "<|tool_call_end|>" }}
        {{- "<|tool_calls_section_end|>" if loop.last }}
    {%- endfor %}
    {{- "<|im_end|>" }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- "<|im_assistant|><think>" + ("</think>" if thinking is false else "") }}
{%- endif %}"""

MINIMAX = """\
{{- tools | tojson }}
{%- for m in messages %}
    {{- "]~b]" + m.role + "\\n" }}
    {{- "<think>\\n" ~ m.reasoning_content ~ "\\n</think>\\n\\n" if m.role == "assistant" }}
    {{- m.content }}
    {%- for c in m.tool_calls %}
        {{- "\\n<minimax:tool_call>\\n" if loop.first }}
        {{- '<invoke name="' + c.function.name + '">\\n' }}
        {%- for key, value in c.function.arguments | items %}
            {{- '<parameter name="' + key + '">' }}
            {{- (value if value is string else value | tojson) + "</parameter>\\n" }}
        {%- endfor %}
        {{- "</invoke>\\n" + ("</minimax:tool_call>" if loop.last else "") }}
    {%- endfor %}
    {{- "[e~[\\n" }}
{%- endfor %}
{{- "]~b]assistant\\n<think>\\n" if add_generation_prompt }}"""

MINIMAX_M3 = """\
{%- set ns = "]<]minimax[>[" %}
{%- macro element(name, value) %}
    {{- ns + "<" + name + ">" }}
    {%- if value is mapping %}
        {%- for key in value %}{{ element(key, value[key]) }}{% endfor %}
    {%- elif value is iterable and value is not string %}
        {%- for item in value %}{{ element("item", item) }}{% endfor %}
    {%- else %}
        {{- value if value is string else value | tojson }}
    {%- endif %}
    {{- ns + "</" + name + ">" }}
{%- endmacro %}
{{- tools | tojson }}
{%- for m in messages %}
    {{- "]~b]" + m.role + "\\n" }}
    {{- "<mm:think>" ~ m.reasoning_content ~ "</mm:think>" if m.role == "assistant" }}
    {{- m.content }}
    {%- for c in m.tool_calls %}
        {{- ns + "<tool_call>\\n" if loop.first }}
        {{- ns + '<invoke name="' + c.function.name + '">' }}
        {%- for key, value in c.function.arguments | items %}{{ element(key, value) }}{% endfor %}
        {{- ns + "</invoke>\\n" + (ns + "</tool_call>" if loop.last else "") }}
    {%- endfor %}
    {{- "[e~[\\n" }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- "]~b]assistant\\n" ~ {"enabled": "<mm:think>", "disabled": "</mm:think>"}[thinking_mode] }}
{%- endif %}"""

MIMO = """\
{{- tools | tojson }}
{%- for m in messages %}
    {{- "<|im_start|>" + m.role + "\\n" }}
    {{- "<think>" ~ m.reasoning_content ~ "</think>" if m.role == "assistant" }}
    {{- m.content }}
    {%- for c in m.tool_calls %}
        {{- "<tool_call>\\n<function=" + c.function.name + ">\\n" }}
        {%- for key, value in c.function.arguments | items %}
            {{- "<parameter=" + key + ">" }}
            {{- value | tojson if value is iterable and value is not string else value }}
            {{- "</parameter>\\n" }}
        {%- endfor %}
        {{- "</function>\\n</tool_call>" }}
    {%- endfor %}
    {{- "<|im_end|>" }}
{%- endfor %}
{{- "<|im_start|>assistant\\n" if add_generation_prompt }}"""

STAND_INS = {
    "glm4": GLM4,
    "kimi_k2": KIMI,
    "mimo": MIMO,
    "minimax_m2": MINIMAX,
    "minimax_m3": MINIMAX_M3,
    "ministral": MINISTRAL,
    "mistral_lists": MISTRAL_LISTS,
}
