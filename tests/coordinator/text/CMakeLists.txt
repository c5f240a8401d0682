add_subdirectory(chat)
add_subdirectory(jinja)
add_subdirectory(tokenizer)
