"""The fields that a reply has for researchers and trainers. They are the same on every route."""

from collections.abc import Sequence

from callwright.serve.api.common.completions import finite, values_json
from callwright.serve.api.common.fields import SamplingFields
from callwright.serve.api.common.wire import Json
from callwright.serve.engine.request import Output, fold
from callwright.serve.offload import offload


def prompt_fields(body: SamplingFields, prompt: Sequence[int]) -> Json:
    return {"prompt_token_ids": prompt} if body.return_token_ids else {}


def token_fields(body: SamplingFields, outputs: Sequence[Output]) -> Json:
    """For the tokens of these outputs, which may be a whole reply or one chunk of it."""
    output, fields = outputs[0] if len(outputs) == 1 else fold(outputs), Json()
    tokens = output.tokens
    if body.return_token_ids:
        fields |= {
            "token_ids": output.token_ids,
            "token_logprobs": [finite(one.logprob) for one in tokens],
            "sampled_logprobs": [finite(one.sampled_logprob or 0.0) for one in tokens],
            "forced_tokens": [one.is_forced for one in tokens],
            "token_versions": list(output.token_versions),
        }
    if body.return_token_ids or output.weights_version != "0":
        fields["weights_version"] = output.weights_version
    if body.processors and (body.return_token_ids or any(one.values for one in tokens)):
        fields["token_values"] = list(map(values_json, tokens))
    if output.routed_experts is not None:
        fields["routed_experts"] = output.routed_experts.tolist()
    return fields


async def token_fields_of(body: SamplingFields, outputs: Sequence[Output]) -> Json:
    """For a whole reply, which may be too long to go through on the event loop."""
    if body.return_token_ids or body.return_routed_experts or body.processors:
        return await offload(lambda: token_fields(body, outputs))
    return token_fields(body, outputs[-1:])
