"""A rank's teachers, each of which reads its own examples alone."""

from collections.abc import Mapping, Sequence

from baton.learner.forward import ForwardRunner
from baton.learner.heads import Likeliest, LogProbs, OutputHead, Outputs
from baton.learner.objective import Objective
from baton.records import Example


class Teachers:
    """All ranks call a method together, also one that has no example for some teacher."""

    def __init__(self, by_role: Mapping[str, ForwardRunner], vocab_size: int) -> None:
        """`vocab_size` is the policy's."""
        self._by_role, self._vocab_size = by_role, vocab_size

    def read(self, examples: Sequence[Example], head: OutputHead) -> list[Outputs]:
        found: dict[int, Outputs] = {}
        for role, teacher in self._by_role.items():
            own = {i: example for i, example in enumerate(examples) if example.teacher == role}
            found.update(zip(own, teacher.read_all(list(own.values()), head), strict=True))
        return [found[index] for index in range(len(examples))]

    def taught(self, examples: Sequence[Example], objective: Objective) -> Sequence[Example]:
        """The same examples, with what the objective needs of their teachers."""
        if not (distillation := objective.distillation):
            return examples
        temperature, top_k = distillation.temperature or objective.temperature, distillation.top_k
        head = Likeliest(temperature, top_k, self._vocab_size) if top_k else LogProbs(temperature)
        outputs = iter(self.read([example for example in examples if example.trained], head))

        def with_outputs(example: Example) -> Example:
            logprobs, second = next(outputs)
            ids = second.int().numpy() if top_k else None
            return example._replace(teacher_logprobs=logprobs.numpy(), teacher_ids=ids)

        return [with_outputs(example) if example.trained else example for example in examples]
