"""From a grammar to packed token masks, through llguidance."""

import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

import llguidance
import numpy as np

# A slice is a set of tokens that llguidance allows at once, where it can prove that all would pass.
# Its default slices include `<`, which may end an XML value, so they would never apply inside one.
_PLAIN = r'[^"\\<\x00-\x1F\x7F]'
_SLICES = [r"[ \n\r\t]+", _PLAIN + "{1,10}", _PLAIN + "{1,30}", _PLAIN + "+"]
_LIMITS = llguidance.LLParserLimits(step_lexer_fuel=2_000_000, verbose_errors=False)
# llguidance recurses along a chain of rules, and a few thousand overflow an ordinary stack.
_STACK_BYTES = 256 << 20
_STACK_SIZE_LOCK = threading.Lock()


class GrammarError(ValueError):
    """A grammar cannot be compiled, or has become too costly to follow."""


class Vocabulary:
    def __init__(
        self,
        pieces: Sequence[bytes],
        encode: Callable[[str], list[int]],
        end_tokens: Sequence[int],
        control_tokens: Collection[int],
    ) -> None:
        """No grammar's text matches a control token. The first end token is the one to inject."""
        self.tokens = pieces  # llguidance reads this and the next three by name
        self.eos_token_id = end_tokens[0]
        self.bos_token_id = None
        self.special_token_ids = sorted({*control_tokens, *end_tokens})
        self.end_tokens = end_tokens
        self._encode = encode
        self._control = frozenset(self.special_token_ids)
        self._token_of_byte = {one[0]: token for token, one in enumerate(pieces) if len(one) == 1}
        self._backend = llguidance.LLTokenizer(
            llguidance.TokenizerWrapper(self), eos_token=list(end_tokens), slices=_SLICES
        )

    def __call__(self, text: str) -> list[int]:
        """The canonical tokens of fixed text, or its bytes if those would say something else."""
        tokens, data = self._encode(text), str.encode(text)
        if self._control.isdisjoint(tokens) and b"".join(self.tokens[t] for t in tokens) == data:
            return tokens
        return self.spell(data)

    def spell(self, data: bytes | bytearray) -> list[int]:
        return [self._token_of_byte[byte] for byte in data]

    def compile(self, grammar: str) -> "Matcher":
        """This can take long, but lets other threads run. Follow copies of the result."""
        with ThreadPoolExecutor(1) as executor:
            with _STACK_SIZE_LOCK:
                usual = threading.stack_size(_STACK_BYTES)
                try:
                    compiled = executor.submit(self._compile, grammar)
                finally:
                    threading.stack_size(usual)
            return compiled.result()

    def _compile(self, grammar: str) -> "Matcher":
        matcher = Matcher(llguidance.LLMatcher(self._backend, grammar, log_level=0, limits=_LIMITS))
        trial = matcher.copy()
        trial.fixed_tokens()
        trial.mask()
        return matcher


class Matcher:
    """A position in a compiled grammar, which advances token by token."""

    def __init__(self, backend: llguidance.LLMatcher) -> None:
        self._backend = backend

    def copy(self) -> "Matcher":
        return Matcher(self._backend.deep_copy())

    @property
    def is_accepting(self) -> bool:
        return self._backend.is_accepting()

    @property
    def is_finished(self) -> bool:
        """Whether the text is whole, and nothing can be added to it."""
        return self._backend.is_stopped() and self.is_accepting

    def mask(self) -> np.ndarray:
        """uint32 [words]. It has the end tokens where the text is whole."""
        words = np.frombuffer(self._backend.compute_bitmask(), "<u4")
        self._check()
        return words

    def fixed_tokens(self) -> list[int]:
        """The tokens that must come next (jump-forward decoding)."""
        tokens = self._backend.compute_ff_tokens()
        self._check()
        return tokens

    def allows(self, tokens: Sequence[int]) -> bool:
        is_allowed = self._backend.validate_tokens(list(tokens)) == len(tokens)
        self._check()
        return is_allowed

    def advance(self, tokens: Sequence[int]) -> None:
        if tokens:
            self._backend.consume_tokens(list(tokens))
        self._check()

    def _check(self) -> None:
        if self._backend.is_error():
            raise GrammarError(self._backend.get_error().split("\n<")[0].strip()[:500])
