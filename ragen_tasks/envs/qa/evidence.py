"""Until benchmarks/judges.py has the new path."""

from ragen_tasks.data.questions.evidence import own_passages as own_passages
from ragen_tasks.data.questions.evidence import supporting_passages as supporting_passages
