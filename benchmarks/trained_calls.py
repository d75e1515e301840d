"""How a trained model that reasons makes tool calls, with the constraint and without it.

python -m benchmarks.trained_calls [MODEL] [--budget 48] [--show]
"""

import argparse
from collections import Counter

import jsonschema

from callwright.sampling import SamplingParams
from callwright.serve.engine import Engine, EngineOptions, Output
from callwright.serve.prompts import Conversation, Message, Prompt, PromptBuilder
from callwright.toolcalls.events import Parsed

PROPERTIES = {
    "get_weather": {"city": {"type": "string"}, "unit": {"enum": ["celsius", "fahrenheit"]}},
    "set_timer": {"minutes": {"type": "integer", "minimum": 1}},
}
SCHEMAS = {
    name: {"type": "object", "properties": own, "required": [*own], "additionalProperties": False}
    for name, own in PROPERTIES.items()
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": schema}}
    for name, schema in SCHEMAS.items()
]
# Each needs a call, and most tempt the model to break the schema.
QUESTIONS = [
    "What is the weather in Lisbon, in celsius?",
    "Set a timer for 10 minutes.",
    "How hot is it in Oslo, in kelvin?",
    "Set a timer for two and a half minutes.",
    "Quel temps fait-il à Lyon ?",
    "Set a timer called 'eggs' for 7 minutes.",
    "Will it rain in Quito tomorrow?",
    "Time 90 seconds for me.",
]
CALL_TOKENS = 64


def parsed(prompt: Prompt, output: Output) -> Parsed:
    parser, ending = prompt.new_parser(), "eos" if output.finish_reason == "stop" else "length"
    return Parsed.of(parser.feed(output.text) + parser.finish(ending))


def is_valid(reply: Parsed) -> bool:
    validators = {name: jsonschema.Draft202012Validator(one) for name, one in SCHEMAS.items()}
    checks = [
        one.name in SCHEMAS and validators[one.name].is_valid(one.arguments) for one in reply.calls
    ]
    return bool(checks) and all(checks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--budget", type=int, default=48)
    parser.add_argument("--show", action="store_true", help="print each reply")
    given = parser.parse_args()
    engine = Engine(given.model, EngineOptions(quantize="int8", max_context=1024, speculate="off"))
    prompts = PromptBuilder(engine.checkpoint)
    conditions = {
        "no reasoning, constraint off": {"thinking_budget": 0, "auto_constraint": False},
        "no reasoning, constraint on": {"thinking_budget": 0},
        "a budget, auto": {"thinking_budget": given.budget},
        "a budget, required": {"thinking_budget": given.budget, "tool_choice": "required"},
    }
    for label, fields in conditions.items():
        built = [
            prompts.build(Conversation([Message("user", one)], tools=TOOLS, **fields))
            for one in QUESTIONS
        ]
        engine.generate([built[0].request(max_tokens=1)])  # so that the others share its prefix
        limit = fields["thinking_budget"] + CALL_TOKENS
        requests = [
            one.request(
                max_tokens=limit,
                sampling=SamplingParams(temperature=1, seed=seed),
                parser=one.new_parser(),
            )
            for seed, one in enumerate(built)
        ]
        outputs = engine.generate(requests)
        replies = list(map(parsed, built, outputs))
        lengths = [len(engine.tokenizer.encode(one.reasoning)) for one in replies]
        codes = Counter(str(found.code) for one in replies for found in one.diagnostics)
        print(
            f"{label}: {sum(map(is_valid, replies))} of {len(replies)} valid, "
            f"{sum(bool(one.calls) for one in replies)} with a call, reasoning of {min(lengths)} "
            f"to {max(lengths)} tokens, diagnostics {dict(codes)}",
            *(repr(output.text) for output in outputs if given.show),
            sep="\n",
            flush=True,
        )


if __name__ == "__main__":
    main()
