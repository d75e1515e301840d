"""Beam search. Each token of each beam runs through the model once, under any constraint."""

import dataclasses
import heapq

from callwright.serve.engine import Engine, Request


def beam_search(engine: Engine, request: Request, width: int) -> list[tuple[float, list[int]]]:
    """The finished beams' log-probabilities and tokens, the likeliest first."""
    beams = [engine.submit(dataclasses.replace(request, stepwise=True, top_logprobs=width))]
    finished = []
    while beams:
        options = []
        for output in engine.run():  # a fork's output repeats its parent's tokens
            score = sum(one.logprob for one in output.tokens)
            if output.finish_reason:
                finished.append((score, output.token_ids))
            elif output.proposal:
                options += [(score + own, output.request_id, t) for t, own in output.proposal.top]
        best = heapq.nlargest(width - len(finished), options)
        children = [engine.fork(parent, token) for _, parent, token in best]
        for parent in beams:
            engine.cancel(parent)
        beams = children
    return sorted(finished, reverse=True)
