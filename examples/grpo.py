"""GRPO (Shao et al., 2024) teaches a tiny MoE which tool to call, with new weights every step.

python -m examples.grpo
"""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from callwright.sampling import SamplingParams
from callwright.serve.engine import Engine, EngineOptions, Output
from callwright.serve.prompts import Conversation, Message, Prompt, PromptBuilder
from callwright.toolcalls import Parsed
from examples import tiny_moe

CITIES, TOOLS = ["Lima", "Oslo", "Rome"], {"rain": "weather", "time": "clock"}
SCHEMA = {"type": "object", "properties": {"city": {"enum": CITIES}}, "required": ["city"]}
GROUP, LENGTH = 8, 112
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1), optax.adam(2e-3))


def reward(prompt: Prompt, output: Output, topic: str, city: str) -> float:
    parser = prompt.new_parser()
    calls = Parsed.of([*parser.feed(output.text), *parser.finish("eos")]).calls
    return sum((one.name == TOOLS[topic]) + (one.arguments["city"] == city) for one in calls) / 2


@jax.jit
def learn(weights: Any, state: Any, tokens: Any, rolled_out: Any, advantages: Any) -> Any:
    """`rolled_out` has the engine's log-probabilities of the tokens that it drew, and else NaN."""

    def loss(weights: Any) -> Any:
        own = jax.vmap(tiny_moe.logprobs, (None, 0))(weights, tokens)
        # The rollouts are on-policy, so no ratio needs clipping.
        gaps = jnp.nan_to_num(own - rolled_out)
        return -(advantages[:, None] * jnp.exp(gaps)).sum(1).mean(), abs(gaps).max()

    gradients, gap = jax.grad(loss, has_aux=True)(weights)
    updates, state = OPTIMIZER.update(gradients, state)
    return optax.apply_updates(weights, updates), state, gap


def prompt_for(builder: PromptBuilder, topic: str, city: str) -> Prompt:
    functions = ({"name": one, "description": one, "parameters": SCHEMA} for one in TOOLS.values())
    tools = [{"type": "function", "function": one} for one in functions]
    asked = [Message("user", f"{topic} {city}")]
    turn = Conversation(asked, tools=tools, tool_choice="required", parallel_calls=False)
    return builder.build(turn)


def train(folder: Path) -> Iterator[tuple[float, float]]:
    """Yields each step's mean reward, and the largest gap between rollout and trainer."""
    tiny_moe.save(weights := tiny_moe.random_weights(), folder)
    engine = Engine(folder, EngineOptions(dtype="float32", max_batch=16, speculate="off"))
    builder, tasks = PromptBuilder(engine.checkpoint), itertools.product(TOOLS, CITIES)
    asked = [one for task in tasks for one in [(prompt_for(builder, *task), task)] * GROUP]
    state, shape = OPTIMIZER.init(weights), (len(asked), LENGTH)
    samplings = (SamplingParams(seed=seed) for seed in itertools.count())
    while True:
        requests = [prompt.request(max_tokens=80, sampling=next(samplings)) for prompt, _ in asked]
        tokens, rolled_out, rewards = np.zeros(shape, int), np.full(shape, np.nan), []
        for row, output in enumerate(engine.generate(requests)):
            prompt, task = asked[row]
            start, end = len(prompt.tokens), len(prompt.tokens) + len(output.tokens)
            tokens[row, :end] = prompt.tokens + output.token_ids
            scores = [np.nan if one.is_forced else one.logprob for one in output.tokens]
            rolled_out[row, start:end] = scores
            rewards.append(reward(prompt, output, *task))
        groups = np.reshape(rewards, (-1, GROUP))
        spread = groups.std(1, keepdims=True) + 1e-4
        advantages = (groups - groups.mean(1, keepdims=True)) / spread
        weights, state, gap = learn(weights, state, tokens, rolled_out[:, 1:], advantages.ravel())
        engine.update_weights(weights)
        yield float(groups.mean()), float(gap)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        for step, (mean, gap) in enumerate(itertools.islice(train(Path(name)), 30)):
            print(f"step {step}: reward {mean:.2f}, largest gap {gap:.1e}", flush=True)
