"""Names each request field that the server does not honour, so that none is ignored in silence."""

from typing import Any

from callwright.serve.api.common.wire import ReportedFields
from callwright.toolcalls.events import Code, Diagnostic

_MAX_REPORTED = 100
_MAX_NAME_LENGTH = 100

# These serve billing, routing, tracing or caching, and never change a reply.
_BOOKKEEPING = {
    *("user", "metadata", "client_metadata", "safety_identifier", "store"),
    *("service_tier", "inference_geo", "betas", "anthropic_version", "anthropic_beta"),
    *("request_id", "rid", "session_id", "custom_labels", "id_slot", "stream_options"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control"),
    *("cache_prompt", "n_cache_reuse", "prediction", "guided_decoding_backend"),
    "skip_special_tokens",  # routers add it to every request; an end token's text is never shown
    "reasoning.context",  # Codex always sends it; the chat template decides what reasoning is kept
}

# With this value, a field asks for what the server does anyway. Libraries send such defaults.
_NEUTRAL_VALUES: dict[str, Any] = {
    **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"), 0),
    **dict.fromkeys(("n_probs", "top_logprobs", "min_keep", "n_keep"), 0),
    **dict.fromkeys(("n", "best_of", "length_penalty", "typical_p"), 1),
    **dict.fromkeys(("echo", "logprobs", "use_beam_search", "early_stopping"), False),
    **dict.fromkeys(("include_stop_str_in_output", "no_stop_trim"), False),
    **dict.fromkeys(("return_hidden_states", "reasoning.exclude"), False),
    **dict.fromkeys(("include_reasoning", "separate_reasoning", "stream_reasoning"), True),
    **{name: [] for name in ("lora", "documents", "mcp_servers")},
    "top_n_sigma": -1,
    "reasoning_format": "auto",
    "truncation": "disabled",
    "verbosity": "medium",
    "modalities": ["text"],
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
}


def ignored_field_diagnostics(body: ReportedFields) -> list[Diagnostic]:
    ignored = [
        (name[:_MAX_NAME_LENGTH], "this server does not support it")
        for name, value in body.unread_fields()
        if name not in _BOOKKEEPING and value != _NEUTRAL_VALUES.get(name)
    ]
    ignored = [*body.overridden_fields(), *ignored]
    notes = [(f"{name} was ignored: {why}", name) for name, why in ignored[:_MAX_REPORTED]]
    if len(ignored) > _MAX_REPORTED:
        notes.append((f"{len(ignored) - _MAX_REPORTED} more fields were ignored", ""))
    return [Diagnostic(Code.FIELD_IGNORED, message, name) for message, name in notes]
