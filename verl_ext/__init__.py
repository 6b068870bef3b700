"""AgenticRAG-R1, and the plugin that trains tasks in verl."""
