"""Reading the files that users bring: text, tables, questions and documents."""
