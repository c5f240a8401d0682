#include "coordinator/text/chat/builtin_templates.h"

#include "absl/strings/str_cat.h"

namespace anyshard::chat {
namespace {

// The instructions in these templates are the ones that each model was trained
// with, and so part of its format. Its makers' encoder has the rules.

// A turn opens with <think> only after the last user message, and earlier
// reasoning is dropped.
constexpr absl::string_view kDeepSeekV32 = R"jinja(
{%- macro instructions() %}

## Tools

You have access to a set of tools you can use to answer the user's question.
You can invoke functions by writing a "<｜DSML｜function_calls>" block like the following as part of your reply to the user:
<｜DSML｜function_calls>
<｜DSML｜invoke name="$FUNCTION_NAME">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
...
</｜DSML｜invoke>
<｜DSML｜invoke name="$FUNCTION_NAME2">
...
</｜DSML｜invoke>
</｜DSML｜function_calls>

String and scalar parameters should be specified as is without any escaping or quotes, while lists and objects should use JSON format. The "string" attribute should be set to "true" for string type parameters and "false" for other types (numbers, booleans, arrays, objects).

If the thinking_mode is enabled, then after function results you should strongly consider outputting a thinking block. Here is an example:

<｜DSML｜function_calls>
...
</｜DSML｜function_calls>

<function_results>
...
</function_results>

<think>...thinking about results</think>

Here are the functions available in JSONSchema format:
<functions>
{% for tool in tools %}
{{ tool.function | tojson }}
{% endfor %}
</functions>
{% endmacro %}

{%- macro invoke(function) %}
  {{- '<｜DSML｜invoke name="' + function.name + '">\n' }}
  {%- for key, value in function.arguments.items() %}
    {{- '\n' if not loop.first }}
    {{- '<｜DSML｜parameter name="' + key + '" string="' + (value is string) | tojson + '">' }}
    {{- value if value is string else value | tojson }}
    {{- '</｜DSML｜parameter>' }}
  {%- endfor %}
  {{- '\n</｜DSML｜invoke>\n' }}
{%- endmacro %}

{%- set thinks = thinking if thinking is defined else enable_thinking is defined and enable_thinking %}
{%- set seen = namespace(last_user=-1, role='') %}
{%- for message in messages %}
  {%- if message.role == 'user' %}{% set seen.last_user = loop.index0 %}{% endif %}
{%- endfor %}

{{- '<｜begin▁of▁sentence｜>' }}
{{- '\n' + instructions() if tools and messages[0].role != 'system' }}
{%- for message in messages %}
  {%- set current = thinks and loop.index0 >= seen.last_user %}
  {%- set prompts = add_generation_prompt or not loop.last %}
  {%- if message.role == 'system' %}
    {{- message.content }}
    {{- '\n' + instructions() if tools and loop.first }}
  {%- elif message.role == 'user' %}
    {{- '<｜User｜>' + message.content }}
    {{- '<｜Assistant｜>' + ('<think>' if current else '</think>') if prompts }}
  {%- elif message.role == 'assistant' %}
    {{- message.get('reasoning_content', '') + '</think>' if current }}
    {{- message.content }}
    {%- if message.tool_calls %}
      {{- '\n\n<｜DSML｜function_calls>\n' }}
      {%- for call in message.tool_calls %}{{ invoke(call.function) }}{% endfor %}
      {{- '</｜DSML｜function_calls>' }}
    {%- endif %}
    {{- '<｜end▁of▁sentence｜>' }}
  {%- elif message.role == 'tool' %}
    {{- '\n\n<function_results>' if seen.role != 'tool' }}
    {{- '\n<result>' + message.content + '</result>' }}
    {%- if loop.last or messages[loop.index].role != 'tool' %}
      {{- '\n</function_results>' }}
      {{- '\n\n' + ('<think>' if current else '</think>') if prompts }}
    {%- endif %}
  {%- else %}
    {{- raise_exception('this model has no role ' + message.role) }}
  {%- endif %}
  {%- set seen.role = message.role %}
{%- endfor %})jinja";

// V4 and V4.1 share kDeepSeekV4Turns, and each has a head that sets:
//   block, space  The tag around the calls, and what precedes the others'
//   names. opening       The text before the first turn, if the model thinks.
//   system        The token of a system turn. Without one, they all come first.
constexpr absl::string_view kDeepSeekEffort = R"jinja(
{%- set thinks = thinking if thinking is defined else enable_thinking is not defined or enable_thinking %}
{%- set levels = {'minimal': 0, 'low': 0, 'none': 1, 'medium': 1, 'high': 1, 'xhigh': 1, 'ultra': 2, 'max': 2} %}
{%- set effort = reasoning_effort | default('high', true) %}
{%- macro refuse_effort() %}
  {{- raise_exception('reasoning_effort must be one of none, minimal, low, medium, high, xhigh, ultra, max for this model') }}
{%- endmacro %})jinja";

constexpr absl::string_view kDeepSeekV4 = R"jinja(
{%- set block, space, system = '<｜DSML｜tool_calls>', '', '' %}
{{- refuse_effort() if effort is not string or effort not in levels }}
{%- set opening = ['',
  'Reasoning Effort: Absolute maximum with no shortcuts permitted.\nYou MUST be very thorough in your thinking and comprehensively decompose the problem to resolve the root cause, rigorously stress-testing your logic against all potential paths, edge cases, and adversarial scenarios.\nExplicitly write out your entire deliberation process, documenting every intermediate step, considered alternative, and rejected hypothesis to ensure absolutely no assumption is left unchecked.\n\n',
  'Reasoning Effort: Beyond maximum — exhaustive, relentless, and uncompromising.\nYou MUST reason with the utmost depth and rigor, leaving absolutely nothing to chance: exhaustively decompose the problem into its most fundamental components, trace every causal chain to its root, and resolve the underlying cause rather than any surface symptom.\nDo not stop reasoning until you have independently verified the solution from multiple angles and are certain that no assumption remains unchecked and no error remains undiscovered.\n\n'
][levels[effort]] %})jinja";

constexpr absl::string_view kDeepSeekV41 = R"jinja(
{%- set block, space, system = '<｜DSML｜ calls>', ' ', '<｜System｜>' %}
{%- set is_budget = effort is integer and 1 <= effort <= 100 %}
{{- refuse_effort() if not is_budget and (effort is not string or effort not in levels) }}
{%- set opening = 'Reasoning Effort: ' ~ (effort if is_budget else [50, 75, 100][levels[effort]])
  ~ ' (range 1-100, the higher the value, the more thorough the reasoning)\n\n' %})jinja";

// Results are part of a user's turn. Earlier reasoning stays only if there are
// tools.
constexpr absl::string_view kDeepSeekV4Turns = R"jinja(
{%- set open, close, block_end = '<｜DSML｜' + space, '</｜DSML｜' + space, '</' + block[1:] %}
{%- set has_tools = tools and tool_choice != 'none' %}

{%- macro instructions() %}
## Tools

You have access to a set of tools to help answer the user's question. You can invoke tools by writing a "{{ block }}" block like the following:

{{ block }}
{{ open }}invoke name="$TOOL_NAME">
{{ open }}parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE{{ close }}parameter>
...
{{ close }}invoke>
{{ open }}invoke name="$TOOL_NAME2">
...
{{ close }}invoke>
{{ block_end }}

String parameters should be specified as is and set `string="true"`. For all other types (numbers, booleans, arrays, objects), pass the value in JSON format and set `string="false"`.

If thinking_mode is enabled (triggered by <think>), you MUST output your complete reasoning inside <think>...</think> BEFORE any tool calls or final response.

Otherwise, output directly after </think> with tool calls or final response.

### Available Tool Schemas

{% for f in tools | map(attribute='function') %}
{{ {'name': f.name, 'description': f.description or '', 'parameters': f.parameters or {} } | tojson }}
{% endfor %}

You MUST strictly follow the above defined tool name and parameter schemas to invoke tool calls.
{% endmacro %}

{%- macro text(content) %}
  {{- content if content is string else content | map(attribute='text') | join('\n\n') }}
{%- endmacro %}

{%- macro invoke(function) %}
  {{- open + 'invoke name="' + function.name + '">\n' }}
  {%- for key, value in function.arguments.items() %}
    {{- open + 'parameter name="' + key + '" string="' + (value is string) | tojson + '">' }}
    {{- value if value is string else value | tojson }}
    {{- close + 'parameter>\n' }}
  {%- endfor %}
  {{- '\n' if space and not function.arguments }}
  {{- close + 'invoke>\n' }}
{%- endmacro %}

{%- set instructions_given = messages | selectattr('role', '==', 'system') | selectattr('content') | list %}
{%- if not system %}
  {%- set first, turns = instructions_given, messages | rejectattr('role', '==', 'system') | list %}
{%- elif messages[0].role == 'system' %}
  {%- set first, turns = instructions_given[:1] if messages[0].content else [], messages[1:] %}
{%- else %}
  {%- set first, turns = [], messages %}
{%- endif %}

{{- '<｜begin▁of▁sentence｜>' }}
{{- system if thinks or first or has_tools }}
{{- opening if thinks }}
{%- for message in first %}{{ '\n\n' if not loop.first }}{{ text(message.content) }}{% endfor %}
{{- '\n\n' + instructions() if has_tools }}
{%- for message in turns %}
  {%- if message.role == 'system' %}
    {{- system + text(message.content) }}
  {%- elif message.role in ['user', 'tool'] %}
    {{- '\n\n' if not loop.first and loop.previtem.role in ['user', 'tool'] else '<｜User｜>' }}
    {{- text(message.content) if message.role == 'user' else '<tool_result>' + text(message.content) + '</tool_result>' }}
  {%- elif message.role == 'assistant' %}
    {%- set keeps = has_tools or drop_thinking is false or (loop.last and not add_generation_prompt) %}
    {{- '<｜Assistant｜>' }}
    {{- '<think>' + message.get('reasoning_content', '') if thinks and keeps }}
    {{- '</think>' + text(message.content) }}
    {%- if message.tool_calls %}
      {{- '\n\n' + block + '\n' }}
      {%- for call in message.tool_calls %}{{ invoke(call.function) }}{% endfor %}
      {{- block_end }}
    {%- endif %}
    {{- '<｜end▁of▁sentence｜>' }}
  {%- else %}
    {{- raise_exception('this model has no role ' + message.role) }}
  {%- endif %}
{%- endfor %}
{{- '<｜Assistant｜>' + ('<think>' if thinks else '</think>') if add_generation_prompt }})jinja";

// Its makers' encoder tokenizes each attribute's value, and each part of a
// message, by itself. All earlier reasoning stays.
constexpr absl::string_view kKimiK3 = R"jinja(
{%- macro open(tag, attributes={}) %}
  {{- '<|open|>' + tag }}
  {%- for key, value in attributes.items() if value or key != 'name' %}
    {{- ' ' + key + '="' + token_break }}
    {{- value | string | replace('&', '&amp;') | replace('"', '&quot;') }}
    {{- token_break + '"' }}
  {%- endfor %}
  {{- '<|sep|>' }}
{%- endmacro %}

{%- macro element(tag, body, attributes={}) %}
  {{- open(tag, attributes) + body + '<|close|>' + tag + '<|sep|>' }}
  {{- '<|end_of_msg|>' if tag == 'message' }}
{%- endmacro %}

{%- macro notice(type, body) %}{{ element('message', body, {'role': 'system', 'type': type}) }}{% endmacro %}

{%- macro fenced(value) %}
  {{- '```json\n' + value | tojson(separators=(',', ':'), sort_keys=true) + '\n```' }}
{%- endmacro %}

{%- macro text(content) %}
  {{- content if content is string else content | map(attribute='text') | join(token_break) }}
{%- endmacro %}

{%- macro arguments(function) %}
  {%- for key, value in function.arguments.items() %}
    {%- set type = 'string' if value is string else 'boolean' if value is boolean else 'null' if value is none
        else 'number' if value is number else 'object' if value is mapping else 'array' %}
    {{- element('argument', value if value is string else value | tojson, {'key': key, 'type': type}) }}
  {%- endfor %}
{%- endmacro %}

{%- macro calls(all) %}
  {%- for call in all %}
    {{- element('call', arguments(call.function), {'tool': call.function.name, 'index': loop.index}) }}
  {%- endfor %}
{%- endmacro %}

{%- macro answer(message) %}
  {%- set reasoning = message.get('reasoning_content', '') %}
  {{- element('think', reasoning if reasoning | trim else '') if thinks }}
  {{- element('response', text(message.content)) }}
  {{- element('tools', calls(message.tool_calls)) if message.tool_calls }}
{%- endmacro %}

{%- set thinks = thinking if thinking is defined else enable_thinking is not defined or enable_thinking %}
{%- set effort = thinking_effort or (reasoning_effort if reasoning_effort != 'none') or 'max' %}
{%- if thinks and effort not in ['low', 'high', 'max'] %}
  {{- raise_exception('reasoning_effort must be one of none, low, high, max for this model') }}
{%- endif %}

{{- notice('tool-declare', '# Tools\nHere are the available tools, described in JSONSchema.\n\n' + fenced(tools)) if tools }}
{{- notice('thinking-effort', '`thinking_effort` guides on how much to think in your thinking channel (not including the response channel), supported values include `low`, `medium`, `high`, and `max`.\nNow the system is invoked with `thinking_effort=' + effort + '`.') if thinks }}
{%- set asked = namespace(calls=[], results=0) %}
{%- for message in messages %}
  {%- if message.role in ['system', 'user'] %}
    {{- element('message', text(message.content), {'role': message.role, 'name': message.name}) }}
  {%- elif message.role == 'assistant' %}
    {%- set goes_on = not loop.first and loop.previtem.role == 'assistant' %}
    {%- set asked.calls = (asked.calls if goes_on else []) + message.get('tool_calls', []) %}
    {%- set asked.results = 0 %}
    {{- element('message', answer(message), {'role': 'assistant', 'name': message.name}) }}
  {%- elif message.role == 'tool' %}
    {%- set by_id = asked.calls | selectattr('id') | selectattr('id', '==', message.tool_call_id) | list %}
    {%- set by_place = asked.calls[asked.results:asked.results + 1] %}
    {%- set name = by_id[0].function.name if by_id else message.name or (by_place[0].function.name if by_place) %}
    {{- raise_exception('a tool message must answer a call, or have a name') if not name }}
    {%- set asked.results = asked.results + 1 %}
    {{- element('message', text(message.content), {'role': 'tool', 'tool': name, 'index': asked.results}) }}
  {%- else %}
    {{- raise_exception('this model has no role ' + message.role) }}
  {%- endif %}
{%- endfor %}

{%- if tools and tool_choice in ['required', 'none'] %}
  {{- notice('tool-choice', 'The system is invoked with `tool_choice=' + tool_choice + '`.\nYou MUST '
      + ('call' if tool_choice == 'required' else 'NOT call any') + ' tools in the next message.') }}
{%- endif %}
{%- if response_format and response_format.type in ['json_object', 'json_schema'] %}
  {{- notice('response-format', 'The system is invoked with `response_format=' + response_format.type
      + '`.\nYour response must be raw JSON data without markdown code blocks (```json) or any additional formatting.'
      + ('\nThe JSON data must match the following schema:\n' + fenced(response_format.json_schema.schema)
         if response_format.type == 'json_schema' else '')) }}
{%- endif %}
{{- open('message', {'role': 'assistant'}) + open('think' if thinks else 'response') if add_generation_prompt }})jinja";

}  // namespace

std::string BuiltinTemplate(absl::string_view model_type) {
  if (model_type == "deepseek_v32") return std::string(kDeepSeekV32);
  if (model_type == "deepseek_v4")
    return absl::StrCat(kDeepSeekEffort, kDeepSeekV4, kDeepSeekV4Turns);
  if (model_type == "deepseek_v41" || model_type == "deepseek_v41_text")
    return absl::StrCat(kDeepSeekEffort, kDeepSeekV41, kDeepSeekV4Turns);
  return model_type == "kimi_k3" ? std::string(kKimiK3) : "";
}

}  // namespace anyshard::chat
