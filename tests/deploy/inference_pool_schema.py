"""The rules of the Inference Extension's v1 InferencePool, which no package ships, restated."""


def _object(required, optional=None):
    fields = required | (optional or {})
    return {
        "type": "object",
        "properties": fields,
        "required": list(required),
        "additionalProperties": False,
    }


def _text(least, most):
    return {"type": "string", "minLength": least, "maxLength": most}


_PORT = _object({"number": {"type": "integer", "minimum": 1, "maximum": 65535}})
_LABELS = {"type": "object", "additionalProperties": _text(0, 63)}
_PICKER = _object(
    {"name": _text(1, 253), "port": _PORT},  # a Service, which is the default kind, needs its port
    {
        "failureMode": {"enum": ["FailOpen", "FailClose"]},
        "group": _text(0, 253),
        "kind": _text(1, 63),
    },
)
_SPEC = {
    "selector": _object({"matchLabels": _LABELS | {"minProperties": 1, "maxProperties": 64}}),
    "targetPorts": {"type": "array", "items": _PORT, "minItems": 1, "maxItems": 8},
    "endpointPickerRef": _PICKER,
}
INFERENCE_POOL = _object(
    {
        "apiVersion": {"const": "inference.networking.k8s.io/v1"},
        "kind": {"const": "InferencePool"},
        "metadata": {"type": "object", "required": ["name"]},
        "spec": _object(_SPEC),
    }
)
