anyshard_library(chat
  SOURCES argument_type.cc builtin_templates.cc call_head.cc call_id.cc
          call_parser.cc chat_template.cc control_tokens.cc conversation.cc
          element_arguments.cc gemma_arguments.cc harmony_parser.cc
          json_scanner.cc literal.cc markers.cc message_style.cc messages.cc
          output_format.cc output_parser.cc plain_tools.cc rearrange.cc
          reasoning_parser.cc template_files.cc tool_set.cc value_delimiter.cc
  PUBLIC absl::function_ref anyshard_base anyshard_jinja
  PRIVATE anyshard_text)
