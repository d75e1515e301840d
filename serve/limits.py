"""Limits on the size of one request, as docs/api.md lists them. Agents stay well below them."""

from dataclasses import dataclass

from callwright.serve.errors import RequestError

EXCEEDED = "limit_exceeded"  # the error code


@dataclass(frozen=True)
class RequestLimits:
    header_seconds: int = 30
    body_bytes: int = 64 << 20
    body_pause_seconds: int = 30
    body_bytes_per_second: int = 1024  # the only one that is a minimum
    json_depth: int = 100
    json_values: int = 2_000_000
    text_characters: int = 8_000_000
    messages: int = 100_000
    images: int = 2048
    image_bytes: int = 32 << 20
    image_pixels: int = 64_000_000
    video_frames: int = 108_000
    video_pixels: int = 9_000_000
    video_decoding_seconds: int = 60
    tools: int = 2048
    schema_characters: int = 500_000
    grammar_characters: int = 500_000
    grammar_seconds: int = 10
    compile_seconds: int = 60
    choices: int = 128
    stop_strings: int = 64
    stop_characters: int = 1024
    bad_words: int = 1024
    cache_salt_characters: int = 1024


LIMITS = RequestLimits()


def over_limit(name: str, subject: str, param: str | None = None) -> RequestError:
    """`name` is a field of RequestLimits."""
    message = f"{subject} is over the limit of {getattr(LIMITS, name)} ({name})"
    return RequestError(message, param=param, code=EXCEEDED)


def check_limit(name: str, amount: float, subject: str, param: str | None = None) -> None:
    if amount > getattr(LIMITS, name):
        raise over_limit(name, subject, param)


def check_prompt_text(characters: int, param: str) -> None:
    """Refuses a huge prompt before tokenizing it, with an error that makes agents compact."""
    if characters > LIMITS.text_characters:
        message = f"prompt is too long: {over_limit('text_characters', 'its text')}"
        raise RequestError(message, param=param, code="context_length_exceeded")
