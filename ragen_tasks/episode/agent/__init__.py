"""`agent: file.py:function`: the user's own loop, which reaches the policy through OpenAI's APIs."""
