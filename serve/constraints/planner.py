"""From what a conversation asks for to the plan that enforces it."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from callwright.sampling.grammar import Matcher
from callwright.serve.chat.conversation import Conversation, Grammar, JsonAnswer, NamedTool
from callwright.serve.constraints.grammars import Grammars, check_schema
from callwright.serve.constraints.plan import CallHeads, ConstraintPlan, Opening
from callwright.serve.constraints.stages import Following
from callwright.serve.errors import RequestError
from callwright.serve.limits import check_limit
from callwright.toolcalls.events import Code, Diagnostic
from callwright.toolcalls.grammar.calls import forced_head, free_head, prose_after
from callwright.toolcalls.parser.streaming import Constrained, Parser
from callwright.toolcalls.toolbox import Toolbox

_EFFORT_BUDGETS = {"none": 0, "minimal": 512, "low": 2048, "medium": 8192, "high": 32768}


def plan_turn(
    grammars: Grammars, conversation: Conversation, opening: Opening, *, auto_constraint: bool
) -> ConstraintPlan:
    tools, began = _callable_tools(conversation), time.monotonic()
    constrained = _constrained(conversation, tools, auto_constraint)
    new_parser = functools.partial(
        Parser,
        tools,
        grammars.layout.dialect,
        starts_in_reasoning=opening.starts_in_reasoning,
        prefill=opening.prefill,
        constrained=constrained,
    )
    if conversation.answer and constrained == "nothing":
        plan = plan_output(grammars, conversation.answer, new_parser, opening.prefill)
    else:
        choice = conversation.tool_choice
        answer, diagnostics = (
            grammars.answer(conversation.answer) if conversation.answer else (None, [])
        )
        plan = ConstraintPlan(
            grammars=grammars,
            new_parser=new_parser,
            diagnostics=diagnostics,
            tools=tools,
            must_call=constrained == "forced",
            must_not_call=choice == "none",
            is_single_call=not conversation.parallel_calls or isinstance(choice, NamedTool),
            answer=answer if constrained == "answer" else None,
            reasoning=opening.reasoning,
            begun=opening.answer,
            thinking_budget=conversation.thinking_budget,
            effort_budget=_EFFORT_BUDGETS.get(conversation.effort or ""),
        )
    if constrained != "nothing" and tools.names:
        plan = _with_calls(plan, conversation, began)
    _check_other_tools(plan, conversation, began)
    if plan.begun:
        _check_begun(plan)
    return plan


def plan_output(
    grammars: Grammars,
    form: JsonAnswer | Grammar,
    new_parser: Callable[[], Parser] | None = None,
    begun: str = "",
) -> ConstraintPlan:
    """One grammar for everything that the model writes."""
    answer, diagnostics = grammars.answer(form)
    return ConstraintPlan(
        grammars=grammars,
        new_parser=new_parser or functools.partial(Parser, Toolbox(), grammars.layout.dialect),
        diagnostics=diagnostics,
        answer=answer,
        begun=begun,
    )


def _callable_tools(conversation: Conversation) -> Toolbox:
    choice = conversation.tool_choice
    if choice == "none":
        return Toolbox()
    allowed = [choice.name] if isinstance(choice, NamedTool) else conversation.allowed_tools
    tools = Toolbox(conversation.all_tools, allowed=allowed)
    for name in set(allowed or ()) - set(tools.names):
        message = f"tool_choice names {name!r:.200}, which is not among the tools"
        raise RequestError(message, param="tool_choice")
    if choice == "required" and not tools.names:
        raise RequestError("tool_choice forces a call, but there are no tools", param="tool_choice")
    return tools


def _constrained(conversation: Conversation, tools: Toolbox, by_default: bool) -> Constrained:
    answer = conversation.answer
    if isinstance(answer, Grammar) and answer.scope == "output":
        if conversation.must_call or conversation.thinking_budget:
            other = "a forced tool_choice" if conversation.must_call else "a thinking budget"
            message = f"a grammar for the whole output leaves no room for {other}"
            raise RequestError(message, param="grammar")
        return "nothing"
    if conversation.must_call or answer:
        return "forced" if conversation.must_call else "answer"
    is_on = by_default if conversation.auto_constraint is None else conversation.auto_constraint
    return "calls" if is_on and tools.names else "nothing"


def _in_time(names: Iterable[str], began: float) -> Iterator[str]:
    for name in names:
        check_limit("compile_seconds", time.monotonic() - began, "compiling the tools", "tools")
        yield name


def _declared(conversation: Conversation) -> dict[str, Mapping[str, Any]]:
    return {tool["function"]["name"]: tool["function"] for tool in conversation.all_tools}


def _check_other_tools(plan: ConstraintPlan, conversation: Conversation, began: float) -> None:
    """A schema that is not enforced this turn is refused for the same faults as one that is."""
    declared = _declared(conversation)
    for name in _in_time((name for name in declared if name not in plan.arguments), began):
        schema = declared[name].get("parameters") or {}
        if declared[name].get("strict") is True:
            plan.grammars.arguments(name, schema, strict=True, may_link=not plan.is_single_call)
        else:
            check_schema(schema, f"the tool {name!r}", "tools")


def _with_calls(plan: ConstraintPlan, conversation: Conversation, began: float) -> ConstraintPlan:
    grammars, layout = plan.grammars, plan.grammars.layout
    declared = _declared(conversation)
    strict = {name for name in plan.tools.names if declared[name].get("strict") is True}
    arguments: dict[str, Matcher] = {}
    inputs: dict[str, Matcher] = {}
    diagnostics = list(plan.diagnostics)
    if callable(layout.dialect.body):
        message = f"the dialect {layout.dialect.name} has no grammar for arguments"
        if strict:
            raise RequestError(f"tools: {min(strict)!r} is strict, but {message}", param="tools")
        if not plan.is_governed:
            return plan
        diagnostics.append(Diagnostic(Code.RELAXED_SCHEMA, message, ""))
    else:
        for name in _in_time(plan.tools.names, began):
            if grammar := conversation.input_grammars.get(name):
                inputs[name] = grammars.custom(
                    grammar, f"the grammar of the tool {name!r}", "tools"
                )
                continue
            schema = declared[name].get("parameters") or {}
            arguments[name], notes = grammars.arguments(
                name, schema, strict=name in strict, may_link=not plan.is_single_call
            )
            diagnostics += notes
    return dataclasses.replace(
        plan, heads=_heads(plan), arguments=arguments, inputs=inputs, diagnostics=diagnostics
    )


def _heads(plan: ConstraintPlan) -> CallHeads:
    layout, compiled = plan.grammars.layout, plan.grammars.compile
    if plan.must_call:
        first = forced_head(layout, "\n" * bool(plan.begun) + layout.before_name, plan.tools.names)
        further = forced_head(layout, layout.next_head, plan.tools.names)
    else:
        first = free_head(layout, [layout.before_name] if plan.answer else layout.heads.values())
        further = free_head(layout, [layout.next_head])
    return CallHeads(
        first=compiled(first),
        further=None if plan.is_single_call else compiled(further),
        prose=compiled(prose_after(layout.heads)),
    )


def _check_begun(plan: ConstraintPlan) -> None:
    """Refuse a reply whose start, which the client wrote, no valid reply has."""
    if plan.must_call:
        parser, marker = plan.new_parser(), plan.grammars.layout.dialect.opener[:-1]
        parser.feed(f"\n{marker}")
        if parser.undecided != len(marker):
            message = "tool_choice forces a call, but the last message ends inside code or a call"
            raise RequestError(message, param="tool_choice")
    elif plan.answer and Following(plan.grammars.vocabulary, plan.starts, plan.begun).is_ruled_out:
        raise RequestError("the last message does not fit the answer's format", param="messages")
