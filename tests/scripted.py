"""Episodes against a sampler that says what a test tells it to."""

import asyncio
import copy
from contextlib import ExitStack
from functools import partial
from itertools import compress

import tiny

from baton.agents import Collector
from baton.agents.episodes import PlaySettings
from baton.cli.launch import prepare
from baton.config import load_config
from baton.records import Completion, Draw, StopReason
from baton.summaries import load
from baton.workers.rollout import play_here

# Like Qwen3's: it drops the reasoning of every turn but the last.
REWRITING = (
    "{% if tools %}tools:{% for t in tools %}{{ t.function.name }};{% endfor %}{% endif %}"
    "{% for m in messages %}<s>{{ m.role }}\n"
    "{% if m.role == 'assistant' and not loop.last %}{{ m.content.split('</think>')[-1] }}"
    "{% else %}{{ m.content }}{% endif %}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "{{ eos_token + '\n' }}{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
TOKENIZER = tiny.tokenizer()


def ids(text):
    return tuple(TOKENIZER.encode(text, add_special_tokens=False))


def text(token_ids):
    return TOKENIZER.decode(list(token_ids), clean_up_tokenization_spaces=False)


def sampled(rollout):
    return tuple(compress(rollout.response_ids, rollout.response_mask))


class Script:
    """Each episode says `turns` in order, and the last one from then on."""

    def __init__(self, *turns):
        self.turns = [ids(turn) if isinstance(turn, str) else tuple(turn) for turn in turns]
        self.requests, self._places = [], {}

    async def generate(self, request):
        self.requests.append(request)
        await asyncio.sleep(0)
        turn, done = self._places.get(request.seed, (len(self._places) * self.is_one, 0))
        whole = self.turns[min(turn, len(self.turns) - 1)]
        said = whole[done:][: request.max_tokens]
        is_over = done + len(said) == len(whole)
        self._places[request.seed] = (turn + 1, 0) if is_over else (turn, done + len(said))
        reason = StopReason.STOP if said[-1] in request.stop_ids else StopReason.LENGTH
        # A log-probability tells the length of its context.
        logprobs = tuple(-float(len(request.prompt_ids) + n) for n in range(len(said)))
        return Completion(said, logprobs, (0,) * len(said), reason)

    is_one = False  # whether every new seed is another sequence of one episode


def collector(generation, sampler, rollout):
    here = partial(play_here, generation, sampler)
    return Collector(here, generation.scorer, PlaySettings(rollout, 0))


def play(model_path, sampler, settings, group_size=1, how=Collector.run):
    """The rollouts of all rows, in order."""
    base = {
        "model.path": model_path,
        "data.train": [{"prompt": "Hi", "answer": "7"}],
        "data.chat_template": REWRITING,
        "reward.function": lambda response, answer: float(answer in response),
        "reward.workers": 0,
        "rollout.max_response_tokens": 400,
    }
    config = load_config(base | copy.copy(settings))
    with ExitStack() as stack:
        loop = prepare(config, stack)
        plan, generation = loop.plan, loop.plan.generation
        rollout = plan.config.rollout.model_copy(update={"group_size": group_size})
        episodes = collector(generation, sampler, rollout)
        groups = asyncio.run(how(episodes, [Draw(prompt) for prompt in loop.train], 1))
    return load([rollout for group in groups for rollout in group])
