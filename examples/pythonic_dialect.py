"""A dialect of one's own, in which a call is a Python expression: <call>f(x=1)</call>.

Serve with it: callwright serve MODEL --tool-format examples/pythonic_dialect.py:PYTHONIC
"""

import ast
from collections.abc import Sequence

from callwright.toolcalls import Call, Dialect


def read(body: str) -> list[Call]:
    match ast.parse(body.strip(), mode="eval").body:
        case ast.Call(func=name, args=[], keywords=keywords):
            return [
                Call(ast.unparse(name), {str(k.arg): ast.literal_eval(k.value) for k in keywords})
            ]
    raise ValueError("not a call with keyword arguments")


def write(calls: Sequence[Call]) -> str:
    def arguments(call: Call) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in call.arguments.items())

    return "\n".join(f"<call>{call.name}({arguments(call)})</call>" for call in calls)


PYTHONIC = Dialect(
    name="pythonic",
    opener="<call>",
    closer="</call>",
    body=read,
    signature=r"<call>\w+\(",
    begin_call=lambda name: f"<call>{name}(",
    write=write,
    instruction="To call a tool, write <call>name(argument=value)</call> on a line of its own.",
)
