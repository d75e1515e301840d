"""Token counts for one request."""

from dataclasses import dataclass

from callwright.serve.engine.request import Output


@dataclass
class Usage:
    """A prompt counts once, however many replies it has."""

    prompt_tokens: int
    replies_per_prompt: int
    output_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.output_tokens

    def add(self, reply: int, output: Output) -> None:
        self.output_tokens += len(output.tokens)
        if output.finish_reason and reply % self.replies_per_prompt == 0:
            self.cached_tokens += output.cached_tokens
