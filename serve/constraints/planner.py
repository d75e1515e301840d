"""Turns a conversation's tools, tool choice and answer format into a `ConstraintPlan`."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from callwright.sampling.grammar import Matcher
from callwright.serve.chat.conversation import Conversation, Grammar, JsonAnswer, NamedTool
from callwright.serve.constraints.compiler import GrammarCompiler, check_schema
from callwright.serve.constraints.plan import ConstraintPlan, HeaderGrammars, ReplyStart
from callwright.serve.constraints.stages import GrammarStage
from callwright.serve.errors import RequestError
from callwright.serve.limits import check_limit
from callwright.serve.offload import work_clock, yielding
from callwright.toolcalls.events import Code, Diagnostic
from callwright.toolcalls.grammar.calls import CallForm, forced_header, free_header, prose_after
from callwright.toolcalls.parser.streaming import Constrained, Parser
from callwright.toolcalls.toolbox import Toolbox

_EFFORT_BUDGETS = {"none": 0, "minimal": 512, "low": 2048, "medium": 8192, "high": 32768}


def plan_turn(
    compiler: GrammarCompiler,
    conversation: Conversation,
    start: ReplyStart,
    *,
    auto_constraint: bool,
    unknown_tools_as_text: bool,
) -> ConstraintPlan:
    tools, began = _callable_tools(conversation), work_clock()
    constrained = _constrained(conversation, tools, auto_constraint)
    new_parser = functools.partial(
        Parser,
        tools,
        compiler.syntax.dialect,
        starts_in_reasoning=start.starts_in_reasoning,
        prefill=start.prefill,
        constrained=constrained,
        unknown_tools_as_calls=bool(tools.names)
        and not (unknown_tools_as_text or conversation.must_call),
    )
    if conversation.answer and constrained == "nothing":
        plan = plan_whole_output(compiler, conversation.answer, new_parser, start.prefill)
    else:
        choice = conversation.tool_choice
        answer, diagnostics = (
            compiler.answer(conversation.answer) if conversation.answer else (None, [])
        )
        plan = ConstraintPlan(
            compiler=compiler,
            new_parser=new_parser,
            diagnostics=diagnostics,
            tools=tools,
            must_call=constrained == "forced",
            must_not_call=choice == "none",
            is_single_call=not conversation.parallel_calls or isinstance(choice, NamedTool),
            answer=answer if constrained == "answer" else None,
            reasoning=start.reasoning,
            prefix=start.answer,
            thinking_budget=conversation.thinking_budget,
            effort_budget=_EFFORT_BUDGETS.get(conversation.effort or ""),
        )
    if constrained != "nothing" and tools.names:
        plan = _with_calls(plan, conversation, began)
    _check_other_tools(plan, conversation, began)
    return _with_prefill(plan, conversation) if plan.prefix else plan


def plan_whole_output(
    compiler: GrammarCompiler,
    form: JsonAnswer | Grammar,
    new_parser: Callable[[], Parser] | None = None,
    prefix: str = "",
) -> ConstraintPlan:
    """One grammar for everything that the model writes."""
    answer, diagnostics = compiler.answer(form)
    return ConstraintPlan(
        compiler=compiler,
        new_parser=new_parser or functools.partial(Parser, Toolbox(), compiler.syntax.dialect),
        diagnostics=diagnostics,
        answer=answer,
        prefix=prefix,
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
            raise RequestError(message, param=answer.field)
        return "nothing"
    if conversation.must_call or answer:
        return "forced" if conversation.must_call else "answer"
    is_on = by_default if conversation.auto_constraint is None else conversation.auto_constraint
    return "calls" if is_on and tools.names else "nothing"


def _timed(names: Iterable[str], began: float) -> Iterator[str]:
    for name in yielding(names):
        check_limit("compile_seconds", work_clock() - began, "compiling the tools", "tools")
        yield name


def _declared(conversation: Conversation) -> dict[str, Mapping[str, Any]]:
    return {tool["function"]["name"]: tool["function"] for tool in conversation.all_tools}


def _check_other_tools(plan: ConstraintPlan, conversation: Conversation, began: float) -> None:
    """Check the schemas that this turn does not enforce, so that a bad one is always refused."""
    declared = _declared(conversation)
    for name in _timed((name for name in declared if name not in plan.arguments), began):
        schema = declared[name].get("parameters") or {}
        if declared[name].get("strict") is True:
            plan.compiler.arguments(name, schema, _form(plan, is_strict=True))
        else:
            check_schema(schema, f"the tool {name!r}", "tools")


def _with_calls(plan: ConstraintPlan, conversation: Conversation, began: float) -> ConstraintPlan:
    compiler, syntax = plan.compiler, plan.compiler.syntax
    declared = _declared(conversation)
    strict = plan.tools.strict.intersection(plan.tools.names)
    arguments: dict[str, Matcher] = {}
    inputs: dict[str, Matcher] = {}
    diagnostics = list(plan.diagnostics)
    if callable(syntax.dialect.body):
        message = f"the dialect {syntax.dialect.name} has no grammar for arguments"
        if strict:
            raise RequestError(f"tools: {min(strict)!r} is strict, but {message}", param="tools")
        if not plan.is_structured:
            return plan
        diagnostics.append(Diagnostic(Code.RELAXED_SCHEMA, message, ""))
    else:
        for name in _timed(plan.tools.names, began):
            if grammar := conversation.input_grammars.get(name):
                inputs[name] = compiler.custom(
                    grammar, f"the grammar of the tool {name!r}", "tools"
                )
                continue
            schema = declared[name].get("parameters") or {}
            arguments[name], notes = compiler.arguments(
                name, schema, _form(plan, is_strict=name in strict)
            )
            diagnostics += notes
    return dataclasses.replace(
        plan, headers=_headers(plan), arguments=arguments, inputs=inputs, diagnostics=diagnostics
    )


def _form(plan: ConstraintPlan, *, is_strict: bool) -> CallForm:
    return CallForm(is_strict, not plan.is_single_call, plan.restart_token)


def _headers(plan: ConstraintPlan) -> HeaderGrammars:
    syntax, compiled = plan.compiler.syntax, plan.compiler.compile
    if plan.must_call:
        first = forced_header(
            syntax, "\n" * bool(plan.prefix) + syntax.before_name, plan.tools.names
        )
        further = forced_header(syntax, syntax.next_header, plan.tools.names)
    else:
        first = free_header(
            syntax, [syntax.before_name] if plan.answer else syntax.headers.values()
        )
        further = free_header(syntax, [syntax.next_header])
    restarted = forced_header(syntax, syntax.before_name, plan.tools.names)
    return HeaderGrammars(
        first=compiled(first),
        further=None if plan.is_single_call else compiled(further),
        prose=compiled(prose_after(syntax.headers)),
        restarted=None if plan.restart_token is None else compiled(restarted),
    )


def _with_prefill(plan: ConstraintPlan, conversation: Conversation) -> ConstraintPlan:
    """Refuse a prefill that no valid reply starts with."""
    if plan.must_call:
        parser, marker = plan.new_parser(), plan.compiler.syntax.dialect.opener[:-1]
        parser.feed(f"\n{marker}")
        if parser.undecided != len(marker):
            message = "tool_choice forces a call, but the last message ends inside code or a call"
            raise RequestError(message, param="tool_choice")
    elif (
        plan.answer and GrammarStage(plan.compiler.vocabulary, plan.starts, plan.prefix).is_rejected
    ):
        if conversation.answer_follows_prefill:
            return dataclasses.replace(plan, prefix="")
        raise RequestError("the last message does not fit the answer's format", param="messages")
    return plan
