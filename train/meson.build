sources += files(
  'chat_template.cpp',
  'data.cpp',
  'read_text.cpp',
  'rows.cpp',
  'table.cpp',
  'token_store.cpp',
)
