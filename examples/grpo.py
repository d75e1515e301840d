"""GRPO (Shao et al., 2024) teaches a tiny MoE which tool to call, with new weights every step.

python -m examples.grpo
"""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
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
        gaps = jax.numpy.nan_to_num(
            own - rolled_out
        )  # the rollouts are on-policy, so none is clipped
        return -(advantages[:, None] * jax.numpy.exp(gaps)).sum(1).mean(), abs(gaps).max()

    gradients, gap = jax.grad(loss, has_aux=True)(weights)
    updates, state = OPTIMIZER.update(gradients, state)
    return optax.apply_updates(weights, updates), state, gap


def train(folder: Path) -> Iterator[tuple[float, float]]:
    """Yields each step's mean reward, and the largest gap between rollout and trainer."""
    tiny_moe.save(weights := tiny_moe.random_weights(), folder)
    engine = Engine(folder, EngineOptions(dtype="float32", max_batch=16, speculate="off"))
    tools = [
        {"type": "function", "function": {"name": n, "description": n, "parameters": SCHEMA}}
        for n in TOOLS.values()
    ]
    builder, tasks = PromptBuilder(engine.checkpoint), list(itertools.product(TOOLS, CITIES))
    asking = {"tools": tools, "tool_choice": "required", "parallel_calls": False}
    prompts = [
        builder.build(Conversation([Message("user", f"{a} {b}")], **asking)) for a, b in tasks
    ]
    state, seeds = OPTIMIZER.init(weights), itertools.count()
    while True:
        asked = [
            (one, task) for one, task in zip(prompts, tasks, strict=True) for _ in range(GROUP)
        ]
        outputs = engine.generate(
            [
                one.request(max_tokens=80, sampling=SamplingParams(seed=next(seeds)))
                for one, _ in asked
            ]
        )
        tokens, rolled_out = (
            np.zeros((len(asked), LENGTH), int),
            np.full((len(asked), LENGTH), np.nan),
        )
        rewards = np.zeros(len(asked))
        for row, ((prompt, task), output) in enumerate(zip(asked, outputs, strict=True)):
            start, end = len(prompt.tokens), len(prompt.tokens) + len(output.tokens)
            tokens[row, :end] = prompt.tokens + output.token_ids
            rolled_out[row, start:end] = [
                np.nan if t.is_forced else t.logprob for t in output.tokens
            ]
            rewards[row] = reward(prompt, output, *task)
        groups = rewards.reshape(-1, GROUP)
        advantages = (groups - groups.mean(1, keepdims=True)) / (
            groups.std(1, keepdims=True) + 1e-4
        )
        weights, state, gap = learn(weights, state, tokens, rolled_out[:, 1:], advantages.ravel())
        engine.update_weights(weights)
        yield float(rewards.mean()), float(gap)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        for step, (mean, gap) in enumerate(itertools.islice(train(Path(name)), 60)):
            print(f"step {step}: reward {mean:.2f}, largest gap {gap:.1e}", flush=True)
