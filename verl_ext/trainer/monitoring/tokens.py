"""How many tokens a run's episodes have given to the model, and taken from it."""

from pydantic import BaseModel

from ragen_tasks.metrics import TokenTotals


class RunTokens(BaseModel):
    """A run's totals, with the episodes that rejection dropped. Checkpoints hold them."""

    training: TokenTotals = TokenTotals()
    validation: TokenTotals = TokenTotals()

    def __str__(self) -> str:
        return f"training took {self.training}; validation took {self.validation}"
