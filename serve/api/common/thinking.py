"""The request fields that control reasoning, in the spellings of the common servers and hosts."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from callwright.serve.api.common.wire import Json, ReportedFields, without_nulls
from callwright.serve.chat.conversation import Effort

_SWITCH_WORDS = {"enabled": True, "disabled": False, "on": True, "off": False}
_SWITCH_WORDS |= {"true": True, "false": False}
_TEMPLATE_SWITCHES = ("enable_thinking", "thinking")
_BUDGET_NAMES = ("thinking_token_budget", "thinking_budget_tokens", "reasoning_budget")


def _effort_level(value: Any) -> Any:
    if isinstance(value, float) and 0 <= value <= 1:  # SGLang also takes a fraction
        return "low" if value < 1 / 3 else "medium" if value < 2 / 3 else "high"
    return None if value in ("auto", "default") else value


EffortField = Annotated[Effort | None, BeforeValidator(_effort_level)]


class ThinkingConfig(ReportedFields):
    """The value of `thinking`, `reasoning` or `think`: an object, a switch or an effort."""

    type: Literal["enabled", "adaptive", "auto", "between_tools", "disabled"] | None = None
    enabled: bool | None = Field(default=None, validation_alias=AliasChoices("enabled", "enable"))
    effort: EffortField = None
    budget: int | None = Field(
        default=None, ge=0, validation_alias=AliasChoices("budget_tokens", "max_tokens")
    )
    display: str | None = None  # Messages acts on this
    summary: str | None = Field(
        default=None, validation_alias=AliasChoices("summary", "generate_summary")
    )

    @model_validator(mode="before")
    @classmethod
    def _from_word(cls, value: Any) -> Any:
        if isinstance(value, str):
            value = _SWITCH_WORDS.get(value.lower(), {"effort": value})
        return {"enabled": value} if isinstance(value, bool) else value

    @property
    def switch(self) -> bool | None:
        return self.enabled if self.type is None else self.type != "disabled"


class ThinkingFields(ReportedFields):
    enable_thinking: bool | None = None
    thinking: ThinkingConfig = Field(
        ThinkingConfig(), validation_alias=AliasChoices("thinking", "think")
    )
    reasoning: ThinkingConfig = ThinkingConfig()
    reasoning_effort: EffortField = None
    thinking_budget: int | None = Field(
        None, ge=0, validation_alias=AliasChoices("thinking_budget", *_BUDGET_NAMES)
    )
    chat_template_kwargs: Json = Field({})

    def thinking_fields(self, effort: Effort | None = None, *, by_default: bool = True) -> Json:
        """The fields of a Conversation that control reasoning.

        Unless `by_default` is set, the model reasons only if some field asks for it. `effort` is
        the one to use if it reasons and no field gives another.
        """
        arguments = normalize_template_arguments(self.chat_template_kwargs)
        in_template = _switch(arguments.get("enable_thinking"))
        switch = _first(
            in_template, self.enable_thinking, self.thinking.switch, self.reasoning.switch
        )
        budget = _first(self.thinking_budget, self.thinking.budget, self.reasoning.budget)
        asked = self.reasoning_effort or self.reasoning.effort or self.thinking.effort
        if switch is None and budget is None and asked is None and not by_default:
            switch = False
        effort = asked or effort
        if in_template is None and switch is False:
            budget, effort = None, "none"
        elif in_template is None and switch and budget != 0 and effort != "none":
            arguments["enable_thinking"] = True
        return {"thinking_budget": budget, "effort": effort, "template_arguments": arguments}


def normalize_template_arguments(given: Json | None) -> Json:
    """A template's variables, with any spelling of the thinking switch as `enable_thinking`."""
    arguments: Json = without_nulls(given or {})
    switch = _first(*(_switch(arguments.get(key)) for key in _TEMPLATE_SWITCHES))
    return arguments if switch is None else arguments | {"enable_thinking": switch}


def _switch(value: Any) -> bool | None:
    """A template would take the string "false" for true."""
    if isinstance(value, str):
        return _SWITCH_WORDS.get(value.lower())
    return bool(value) if isinstance(value, int) else None


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)
