"""What the server prints once it is ready."""

import json
import shlex

from callwright.serve.api.service import Service
from callwright.serve.devices import name_of_devices

_QUESTION = "What is the weather in Porto?"
_TOOL = {
    "name": "get_weather",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}


def banner(service: Service, url: str, *, has_key: bool) -> str:
    dialect, kernels = service.prompts.dialect, service.engine.kernels.report()
    chosen = (f"{name}: {entry['implementation']}" for name, entry in kernels.items())
    return f"""
Serving {service.model_name}

  API          {url}/v1
  Playground   {url}/
  Tool format  {dialect.name if dialect else "none"}
  Device       {name_of_devices(service.engine.deployment.model.partition.device_count)}
  Kernels      {", ".join(chosen)}

{_sample_request(service, url, has_key)}
"""


def _sample_request(service: Service, url: str, has_key: bool) -> str:
    route = "chat/completions"
    body: dict[str, object] = {"messages": [{"role": "user", "content": _QUESTION}]}
    if not service.prompts.template:
        route, body = "completions", {"prompt": _QUESTION}
    elif service.prompts.dialect:
        body["tools"] = [{"type": "function", "function": _TOOL}]
    fields = (f'"{name}": {json.dumps(value)}' for name, value in body.items())
    data = "{" + ",\n       ".join([*fields, '"max_tokens": 512']) + "}"
    key = ['-H "Authorization: Bearer $CALLWRIGHT_API_KEY"'] * has_key
    start = f"curl {shlex.quote(f'{url}/v1/{route}')} -H 'Content-Type: application/json'"
    return " \\\n  ".join([start, *key, f"-d {shlex.quote(data)}"])
