"""Score responses by asking the judge."""

import asyncio
from collections.abc import Sequence
from typing import Self

from baton.config.scoring import JudgeConfig
from baton.errors import RewardError
from baton.records import Prompt, Rollout, Score
from baton.rewards.judge.client import Client, NoReplyError, RefusedError
from baton.rewards.judge.rubric import Question, Rubric
from baton.rewards.texts import response_messages


class Judge:
    def __init__(self, config: JudgeConfig) -> None:
        self.config = config
        self._rubric = Rubric(config.prompt)
        self._client = Client(config)
        self.columns = self._rubric.names

    def __enter__(self) -> Self:
        self._client.open()
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def check(self, prompts: Sequence[Prompt]) -> None:
        for prompt in prompts:
            question = self._rubric.question(prompt, [{"role": "assistant", "content": "Hello."}])
            if not question.shows_response:
                raise RewardError(
                    f"judge.prompt leaves out the response to {prompt.origin}, or changes it. "
                    "Write {{ response }} as it is, for every row."
                )

    async def score(self, group: Sequence[Rollout]) -> list[Score]:
        """Equal responses are judged once, so that the judge's noise gives neither an advantage."""
        questions = [self._rubric.question(r.prompt, response_messages(r)) for r in group]
        tasks = {q: asyncio.create_task(self._ask(q)) for q in dict.fromkeys(questions)}
        try:
            await asyncio.gather(*tasks.values())
        finally:
            for task in tasks.values():
                task.cancel()
        return [tasks[question].result() for question in questions]

    async def _ask(self, question: Question) -> Score:
        try:
            return question.read(await self._client.ask(question.text))
        except NoReplyError as error:
            return Score.outage(str(error))
        except RefusedError as error:
            return Score.failure(str(error))
