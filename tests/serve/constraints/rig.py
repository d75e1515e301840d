"""The real prompts, matcher, sampler and parser, with a function for a model."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from callwright.model.checkpoint.files import Checkpoint
from callwright.sampling import SamplingParams
from callwright.serve.engine.defaults import end_tokens
from callwright.serve.engine.sampler.programs import SamplerPrograms
from callwright.serve.engine.sampler.slot_sampler import SampleRow, SlotSampler
from callwright.serve.engine.sequence import SequenceState
from callwright.serve.prompts import Conversation, Message, PromptBuilder
from callwright.serve.tokenizer import tokenizer_of
from callwright.toolcalls.events import Parsed
from tests.scripted import SCRIPT, wanting

TEMPLATE = "{{ messages[0].content }}{% if think %}<think>\n{% endif %}"


class Reply(NamedTuple):
    text: str
    finish: str
    parsed: Parsed
    tokens: tuple
    steps: int

    @property
    def calls(self):
        return [(call.name, call.arguments) for call in self.parsed.calls]

    @property
    def codes(self):
        return [found.code for found in self.parsed.diagnostics]


class Rig:
    def __init__(self, folder, dialect):
        checkpoint = Checkpoint(folder)
        self.dialect, self.tokenizer = dialect, tokenizer_of(checkpoint)
        self.prompts = PromptBuilder(checkpoint, tool_format=dialect)
        self._end_tokens = end_tokens(checkpoint)
        known = self.tokenizer.known_tokens(self.tokenizer.size)
        placement = jax.NamedSharding(Mesh(jax.devices()[:1], ("device",)), jax.P())
        programs = SamplerPrograms(1, len(known), len(known), placement, self._end_tokens, [SCRIPT])
        self._sampler = SlotSampler(programs, known)
        self._indifferent = np.linspace(1e-3, 0, len(known))  # so that no token ties for the top

    def build(self, tools=(), think=False, prefill=None, **fields):
        begun = [] if prefill is None else [Message("assistant", prefill)]
        conversation = Conversation(
            [Message("user", "Go. "), *begun],
            tools=tools,
            template_arguments={"think": think},
            continue_last=bool(begun),
            **fields,
        )
        return self.prompts.build(conversation)

    def say(self, text, *arguments, spans=(), **fields):
        """The reply of a model that wants to write this text."""
        params = SamplingParams(seed=0, spans=spans, processors=wanting(self.tokenizer, text))
        return self.run(lambda: self._indifferent, params, *arguments, **fields)

    def run(self, logits, params, *arguments, max_tokens=1000, stop=(), **fields):
        prompt = self.build(*arguments, **fields)
        parser = prompt.new_parser()
        request = prompt.request(
            parser=parser, sampling=params, max_tokens=max_tokens, stop=stop, logprobs=False
        )
        seq = SequenceState(0, request, 10**6, self.tokenizer, self._end_tokens)
        seq.start(params.spans, self.tokenizer.size)
        params = dataclasses.replace(params, spans=seq.constraint.spans)
        self._sampler.fill(0, self._sampler.new_row(params, params.seed, []))
        steps = 0
        while seq.is_generating:
            self._sampler.observe(0, seq.unobserved)
            seq.unobserved.clear()
            orders = {0: SampleRow(0, *seq.constraint.allowed_along(()))}
            _, fetch = self._sampler.sample(np.float32([logits()]), orders, 0)
            seq.append_sampled(*fetch()[0])
            steps += 1
        output = seq.report()
        events = [*prompt.diagnostics, *parser.validate(output.events)]
        return Reply(output.text, output.finish_reason, Parsed.of(events), output.tokens, steps)


def function(name="f", parameters=None, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def required(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}
