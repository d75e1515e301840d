"""POST /tokenize, /detokenize and /apply-template, and GET /tokenizer_info."""

from pydantic import AliasChoices, Field

from callwright.serve.api.chat.reader import ChatReader
from callwright.serve.api.chat.request import ChatBody
from callwright.serve.api.common.wire import Fields, Json, ListOf, validated
from callwright.serve.api.service import Service
from callwright.serve.errors import RequestError
from callwright.serve.limits import check_limit
from callwright.serve.offload import yielding
from callwright.serve.tokenizer import named_tokens


class TokenizeBody(Fields):
    """Accepts both llama.cpp's field names and vLLM's."""

    content: str = Field(validation_alias=AliasChoices("content", "prompt"))
    add_special: bool = Field(
        False, validation_alias=AliasChoices("add_special", "add_special_tokens")
    )


class DetokenizeBody(Fields):
    tokens: ListOf[int]


def tokenize(service: Service, fields: Json) -> Json:
    tokenizer = service.engine.tokenizer
    if fields.get("messages") is not None:
        tokens = _prompt_tokens(service, fields)
    else:
        body = validated(TokenizeBody, fields)
        check_limit("text_characters", len(body.content), "content", "content")
        tokens = tokenizer.encode(body.content, add_special_tokens=body.add_special)
    pieces = ({"id": token, "piece": tokenizer.token_label(token)} for token in yielding(tokens))
    return {
        "tokens": list(pieces) if fields.get("with_pieces") else tokens,
        "count": len(tokens),
        "max_model_len": service.engine.limits.max_context,
    }


def detokenize(service: Service, fields: Json) -> Json:
    tokens, size = validated(DetokenizeBody, fields).tokens, service.engine.config.vocabulary_size
    for token in tokens:
        if not 0 <= token < size:
            message = f"tokens has the id {token}, but ids run from 0 to {size - 1}"
            raise RequestError(message, param="tokens")
    text = service.engine.tokenizer.decode(yielding(tokens))
    return {"content": text, "prompt": text}


def apply_template(service: Service, fields: Json) -> Json:
    return {"prompt": service.engine.tokenizer.decode(yielding(_prompt_tokens(service, fields)))}


def tokenizer_info(service: Service) -> Json:
    """What lm-evaluation-harness asks of a remote tokenizer."""
    return {**named_tokens(service.engine.checkpoint), "chat_template": service.prompts.template}


def _prompt_tokens(service: Service, fields: Json) -> list[int]:
    return service.prompts.tokens(ChatReader(validated(ChatBody, fields)).read())
