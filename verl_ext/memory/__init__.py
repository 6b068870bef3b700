"""The AgenticRAG-R1 agent: a stack of actions over a retriever."""
