"""Tasks of kind `agentic_rag`."""

from ragen_tasks.envs.qa.settings import RagSettings
from ragen_tasks.envs.qa.task import RagTask
from ragen_tasks.episode import Task
from ragen_tasks.migrations.question_tasks import TASKS_OF_THE_FIRST_RELEASE, Version1Task


class RagSpec(RagSettings):
    """Opens a question task, at any of its versions."""

    def open(self) -> RagTask:
        return RagTask(self)

    def open_version(self, version: int) -> Task:
        if version == 1 and self.task in TASKS_OF_THE_FIRST_RELEASE:
            return Version1Task(self.model_copy(update={"version": 1}))
        return super().open_version(version)
