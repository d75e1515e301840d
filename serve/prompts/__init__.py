"""From a conversation to prompt tokens and a constraint, through the checkpoint's own template."""

from callwright.serve.chat.conversation import (
    Conversation,
    Grammar,
    JsonAnswer,
    Message,
    NamedTool,
    PastCall,
    Picture,
)
from callwright.serve.prompts.builder import Prompt, PromptBuilder

__all__ = [
    "Conversation",
    "Grammar",
    "JsonAnswer",
    "Message",
    "NamedTool",
    "PastCall",
    "Picture",
    "Prompt",
    "PromptBuilder",
]
