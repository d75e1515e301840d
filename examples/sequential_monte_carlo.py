"""Sequential Monte Carlo (Lew et al., 2023): replies that meet a constraint, each as likely as the
model finds it. Masking alone favours those that the model was pushed into, and weights undo that.
"""

import dataclasses

import numpy as np

from callwright.serve.engine import Engine, Output, Request


def sample(engine: Engine, request: Request, count: int, seed: int = 0) -> list[Output]:
    random, root = np.random.default_rng(seed), dataclasses.replace(request, stepwise=True)

    def fork(parent: int, token: int | None = None) -> int:
        return engine.fork(parent, token, seed=int(random.integers(2**62)))

    first, ended = engine.submit(root), list[Output]()
    weighed = {fork(first): 0 for _ in range(count)}  # how many of each particle's tokens are
    engine.cancel(first)
    while weighed:
        particles, weights = ended + (outputs := engine.run()), [0.0] * len(ended)
        for one in outputs:
            new = [*one.tokens, *filter(None, [one.proposal])][weighed[one.request_id] :]
            weights.append(sum(token.logprob - (token.sampled_logprob or 0) for token in new))
        odds = np.exp(np.subtract(weights, max(weights)))
        chosen = [particles[n] for n in random.choice(count, count, p=odds / odds.sum())]
        ended, parents = [one for one in chosen if one.finish_reason], weighed
        weighed = {
            fork(one.request_id, one.proposal.token): len(one.tokens) + 1
            for one in chosen
            if one.proposal
        }
        for parent in parents:
            engine.cancel(parent)
    return ended
