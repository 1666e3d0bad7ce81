"""Recompiles a method from its source, with an edit."""

import ast
import linecache
from collections.abc import Callable, Iterator
from functools import lru_cache
from types import CodeType, FunctionType
from typing import TypeVar

Result = TypeVar("Result")


def edited(
    function: FunctionType, edit: Callable[[ast.FunctionDef], Result]
) -> tuple[FunctionType, Result] | None:
    """The function after `edit` has changed its tree. None unless its source gives the code that runs.

    It is compiled amid its surroundings, so `super()`, private names, closures and tracebacks still work.
    """
    code = function.__code__
    for tree in _surroundings(function):
        if _compile(tree, code) != code:
            continue
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef) and _first_line(node) == code.co_firstlineno:
                result = edit(node)
                new_code = _compile(tree, code) or code
                new = FunctionType(
                    new_code, function.__globals__, None, function.__defaults__, function.__closure__
                )
                new.__kwdefaults__ = function.__kwdefaults__
                return new, result
    return None


def _surroundings(function: FunctionType) -> list[ast.Module]:
    """The statement of its file that holds it: after the file's imports, which change how a call on a module
    compiles, and alone, as a notebook would have compiled it. A whole file can take a tenth of a second."""
    code = function.__code__
    lines = linecache.getlines(code.co_filename, function.__globals__)
    try:
        imports, spans = _statements("".join(lines))
        first, last = max(span for span in spans if span[0] <= code.co_firstlineno)
        own = ast.parse("\n" * (first - 1) + "".join(lines[first - 1 : last])).body  # a copy to edit
    except (SyntaxError, ValueError):  # edited since it was imported, or gone
        return []
    return [
        ast.Module([*(node for node in imports if _first_line(node) != first), *own], []),
        ast.Module(own, []),
    ]


@lru_cache(maxsize=8)
def _statements(source: str) -> tuple[list[ast.stmt], list[tuple[int, int]]]:
    """Those that import into the file's own scope, and the first and last line of each."""
    body = ast.parse(source).body
    plain = [node for node in body if not isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Assign)]
    imports = [node for node in plain if any(isinstance(each, ast.alias) for each in ast.walk(node))]
    return imports, [(_first_line(node), node.end_lineno or node.lineno) for node in body]


def _first_line(node: ast.stmt) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", [])))


def _compile(tree: ast.Module, like: CodeType) -> CodeType | None:
    """The counterpart of `like` in the compiled tree. Nothing is run."""
    module = compile(tree, like.co_filename, "exec", dont_inherit=True)
    place = like.co_qualname, like.co_firstlineno
    return next((code for code in nested(module) if (code.co_qualname, code.co_firstlineno) == place), None)


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)
