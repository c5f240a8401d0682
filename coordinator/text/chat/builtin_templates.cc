#include "coordinator/text/chat/builtin_templates.h"

namespace anyshard::chat {
namespace {

// The instructions about tools are the ones that the model was trained with,
// and so part of its format. Its makers' encoder has the rules: a turn opens
// with <think> only after the last user message, and earlier reasoning is
// dropped.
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

}  // namespace

absl::string_view BuiltinTemplate(absl::string_view model_type) {
  return model_type == "deepseek_v32" ? kDeepSeekV32 : "";
}

}  // namespace anyshard::chat
