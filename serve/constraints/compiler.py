"""Compiles grammars on the caller's thread, and caches them for later requests."""

import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from callwright.sampling.grammar import GrammarError, Matcher, Vocabulary
from callwright.serve.chat.conversation import Grammar, JsonAnswer
from callwright.serve.constraints.isolated_compile import compile_in_subprocess
from callwright.serve.errors import RequestError
from callwright.serve.limits import LIMITS, check_limit, over_limit
from callwright.serve.offload import blocking_call
from callwright.serve.tokenizer import Tokenizer
from callwright.toolcalls.dialects import Dialect
from callwright.toolcalls.events import Code, Diagnostic
from callwright.toolcalls.grammar.calls import (
    REASONING,
    CallForm,
    CallSyntax,
    UnenforceableError,
    answer_grammar,
    arguments_grammar,
    stop_after_call,
)
from callwright.toolcalls.parser.tags import THINK_CLOSE, THINK_OPEN

_CACHE_SIZE = LIMITS.tools  # enough for the tools of several agents


class CompiledSchema(NamedTuple):
    matcher: Matcher
    diagnostics: list[Diagnostic]


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, end_tokens: Sequence[int], dialect: Dialect) -> None:
        self.syntax = CallSyntax.of(dialect)
        self.end_tokens = end_tokens
        self.compile = functools.lru_cache(_CACHE_SIZE)(self._compile)
        self._for_schema = functools.lru_cache(_CACHE_SIZE)(self._compile_schema)
        self._try_compile = functools.lru_cache(_CACHE_SIZE)(blocking_call()(compile_in_subprocess))
        self._tokenizer = tokenizer

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        tokenizer, dialect = self._tokenizer, self.syntax.dialect
        if not self.end_tokens:
            raise RequestError("this checkpoint names no end token, so no grammar could end")
        markers = (dialect.opener, dialect.closer, THINK_OPEN, THINK_CLOSE)
        control = [token for text, token in tokenizer.control_tokens.items() if text not in markers]
        pieces = [tokenizer.token_bytes(token) for token in range(tokenizer.size)]
        return Vocabulary(pieces, tokenizer.encode, self.end_tokens, control)

    @functools.cached_property
    def reasoning(self) -> Matcher:
        return self.vocabulary.compile(REASONING)

    def arguments(self, name: str, schema: Any, form: CallForm) -> CompiledSchema:
        return self._schema(f"the tool {name!r}", "tools", schema, form.is_strict, form)

    def answer(self, form: JsonAnswer | Grammar) -> CompiledSchema:
        if isinstance(form, JsonAnswer):
            return self._schema("the answer's schema", form.field, form.schema, form.strict, None)
        return CompiledSchema(self.custom(form, form.field, form.field), [])

    def stop_after_call(self, stops: Sequence[str]) -> Matcher | None:
        """Whitespace and the dialect's own markers separate calls, so they cannot end a turn."""
        markers = tuple(filter(None, [self.syntax.dialect.opener, self.syntax.dialect.closer]))
        texts = [one for one in stops if one.strip() and not any(m in one for m in markers)]
        return self.compile(stop_after_call(texts)) if texts else None

    def custom(self, grammar: Grammar, subject: str, param: str) -> Matcher:
        check_limit("grammar_characters", len(grammar.definition), subject, param)
        try:
            text = self._try_compile(grammar.syntax, grammar.definition, LIMITS.grammar_seconds)
            return self.compile(text)
        except TimeoutError as error:
            raise over_limit("grammar_seconds", f"compiling {subject}", param) from error
        except ValueError as error:
            raise RequestError(f"{subject} cannot be compiled: {error}", param=param) from error

    @blocking_call()
    def _compile(self, grammar: str) -> Matcher:
        return self.vocabulary.compile(grammar)

    def _schema(
        self, subject: str, param: str, schema: Any, strict: bool, form: CallForm | None
    ) -> CompiledSchema:
        check_schema(schema, subject, param)
        matcher, relaxed = self._for_schema(json.dumps(schema), form)
        if relaxed and strict:
            raise RequestError(f"{param}: {subject} is strict, but {relaxed[0]}", param=param)
        notes = [Diagnostic(Code.RELAXED_SCHEMA, f"in {subject}, {why}", "") for why in relaxed]
        return CompiledSchema(matcher, notes)

    def _compile_schema(self, schema: str, form: CallForm | None) -> tuple[Matcher, list[str]]:
        """The matcher, and what it leaves unenforced. `form` is None for an answer."""

        def attempt(schema: Any) -> tuple[Matcher, list[str]]:
            if form is None:
                text, relaxed = answer_grammar(schema)
            else:
                text, relaxed = arguments_grammar(self.syntax, schema, form)
            return self._compile(text), list(map(str, relaxed))

        try:
            return attempt(json.loads(schema))
        except (UnenforceableError, GrammarError) as error:
            anything = {} if form is None else {"type": "object"}
            return attempt(anything)[0], [f"none of the schema can be enforced: {error}"]


def check_schema(schema: Any, subject: str, param: str) -> None:
    """Refuse a schema that is too large, even if it is not enforced."""
    size = len(json.dumps(schema, ensure_ascii=False, separators=(",", ":")))
    check_limit("schema_characters", size, f"{param}: the size of {subject}", param)
