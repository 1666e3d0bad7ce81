"""Finds chains in a method's syntax tree, and routes their layers through `Steps`.

A trace would bake in flags, random draws and branches, and drop side effects. Here the rest of the method
stays the Python that it was. The syntax proves that nothing else reads the values inside a chain, and
`Steps` checks at each call that the modules are still what they were.
"""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from mabn_fast.nn.fusion.activations import METHODS, SPELLINGS

_NESTED_SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.GeneratorExp
_INTROSPECTION = {"locals", "vars", "eval", "exec"}


class Roles(NamedTuple):
    """A module's attributes, by name, as they were at conversion."""

    convolutions: frozenset[str]  # here and in the next two, a sequence counts as its last layer
    norms: frozenset[str]
    pools: frozenset[str]
    activations: frozenset[str]
    busy: frozenset[str]  # every child but an `nn.Identity`

    @property
    def routed(self) -> frozenset[str]:
        return self.convolutions | self.norms | self.pools


@dataclass(frozen=True)
class Link:
    """A convolution that only a norm reads, or a norm that only an activation does. Names are attributes."""

    reader: str  # for a function or a tensor's method, "." and its spelling
    source: str = ""
    adds: bool = False
    through: tuple[str, ...] = ()  # called on the value, so they must be absent or the identity
    past: tuple[str, ...] = ()  # called on other values while the source waits


@dataclass(frozen=True)
class _Match:
    """A link as far back as it has been followed, with the nodes to replace."""

    link: Link
    sources: frozenset[str]  # where it may start
    may_add: bool
    add: ast.BinOp | ast.AugAssign | None = None
    source: ast.Call | None = None

    def extended(self, through: tuple[str, ...] = (), past: tuple[str, ...] = ()) -> "_Match":
        link = replace(self.link, through=self.link.through + through, past=self.link.past + past)
        return replace(self, link=link)

    def adding(self, node: ast.BinOp | ast.AugAssign) -> "_Match":
        return replace(self, link=replace(self.link, adds=True), may_add=False, add=node)


def rewrite(method: ast.FunctionDef, roles: Roles) -> list[Link] | None:
    """Changes `method` in place and returns its links, or None if it calls no layer that a chain takes."""
    parameters = method.args.posonlyargs + method.args.args
    if not parameters:
        return None
    finder = _Finder(method, parameters[0].arg, roles)
    if not (calls := finder.layer_calls()):
        return None
    matches = finder.matches()
    _Router(finder.owner, calls, matches).visit(method)
    ast.fix_missing_locations(method)
    return [match.link for match in matches.values()]


def _names(node: ast.AST, name: str) -> list[ast.Name]:
    return [inner for inner in ast.walk(node) if isinstance(inner, ast.Name) and inner.id == name]


def _is_dotted(node: ast.expr) -> bool:
    return isinstance(node, ast.Name) or (isinstance(node, ast.Attribute) and _is_dotted(node.value))


def _is_plain_test(node: ast.expr) -> bool:
    """Such as `self.downsample is not None`: it calls nothing."""
    return not any(isinstance(inner, ast.Call | ast.NamedExpr) for inner in ast.walk(node))


def _assignment(statement: ast.stmt) -> tuple[str, ast.expr] | None:
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)], value=value):
            return name, value
    return None


def _evaluated_first(statement: ast.stmt) -> Iterator[ast.expr]:
    """The nested expressions before which a statement runs nothing, as `g(x)` is in `y = f(g(x))`."""
    node = statement.value if isinstance(statement, ast.Assign | ast.Return) else None
    while node is not None:
        yield node
        match node:
            case ast.Call(func=function, args=[first, *_]) if _is_dotted(function):
                node = first
            case ast.Call(func=ast.Attribute(value=first)) | ast.BinOp(left=first):
                node = first
            case _:
                node = None


class _Finder:
    def __init__(self, method: ast.FunctionDef, owner: str, roles: Roles) -> None:
        self.method, self.owner, self.roles = method, owner, roles
        self.nodes = [node for statement in method.body for node in ast.walk(statement)]

    def layer_calls(self) -> set[ast.Call]:
        calls = [] if self._rebinds_owner() else [node for node in self.nodes if isinstance(node, ast.Call)]
        return {call for call in calls if (child := self._child_call(call)) and child[0] in self.roles.routed}

    def matches(self) -> dict[ast.Call, _Match]:
        """By the call of each link's reader."""
        history = {
            node: block[: index + 1]
            for block in self._blocks()
            for index, statement in enumerate(block)
            for node in _evaluated_first(statement)
        }
        found = {}
        for node in self.nodes:
            if isinstance(node, ast.Call) and (reading := self._reading(node)):
                value, reader = reading
                is_norm = reader in self.roles.norms
                sources = self.roles.convolutions if is_norm else self.roles.norms
                if match := self._follow(
                    value, history.get(node, []), _Match(Link(reader), sources, not is_norm)
                ):
                    found[node] = match
        return found

    def _rebinds_owner(self) -> bool:
        return any(
            (isinstance(node, ast.arg) and node.arg == self.owner)
            or (isinstance(node, ast.Name) and node.id == self.owner and not isinstance(node.ctx, ast.Load))
            for node in self.nodes
        )

    def _blocks(self) -> list[list[ast.stmt]]:
        """The statement lists in which a variable can be followed."""
        if any(
            isinstance(node, ast.Try | ast.TryStar | ast.Global | ast.Nonlocal)
            or (isinstance(node, ast.Name) and node.id in _INTROSPECTION)
            for node in self.nodes
        ):
            return []
        compound = [node for node in self.nodes if isinstance(node, ast.If | ast.For | ast.While | ast.With)]
        return [getattr(node, part, []) for node in (self.method, *compound) for part in ("body", "orelse")]

    def _child_call(self, node: ast.expr) -> tuple[str, ast.expr] | None:
        """The name and the argument in `self.name(argument)`."""
        match node:
            case ast.Call(
                func=ast.Attribute(value=ast.Name(id=self.owner), attr=name), args=[x], keywords=[]
            ):
                return None if isinstance(x, ast.Starred) else (name, x)
        return None

    def _reading(self, call: ast.Call) -> tuple[ast.expr, str] | None:
        """The argument and the name of a norm, or of what looks like an activation."""
        if child := self._child_call(call):
            return (child[1], child[0]) if child[0] in self.roles.norms | self.roles.activations else None
        match call:
            case ast.Call(func=ast.Attribute(value=x, attr=name), args=[], keywords=[]) if name in METHODS:
                return x, f".{name}"
            case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name), args=[x, *rest]):
                options = rest + [keyword.value for keyword in call.keywords]
                if name in SPELLINGS and all(
                    isinstance(option, ast.Constant) or _is_dotted(option) for option in options
                ):
                    return x, f".{name}"
        return None

    def _side_calls(self, node: ast.expr) -> tuple[str, ...] | None:
        """The children that an expression calls, or None if it does anything else."""
        if isinstance(node, ast.Name | ast.Constant):
            return ()
        if (child := self._child_call(node)) and (inner := self._side_calls(child[1])) is not None:
            return *inner, child[0]
        return None

    def _follow(self, node: ast.expr, history: list[ast.stmt], match: _Match) -> _Match | None:
        """Follows a value back to its source. `history` ends with the statement that holds `node`."""
        if isinstance(node, ast.Name):
            is_private = history and self._is_last_use(node.id, history[-1])
            return self._follow_variable(node.id, history[:-1], match) if is_private else None
        if isinstance(node, ast.Call) and (child := self._child_call(node)):
            name, argument = child
            if name in match.sources:
                return replace(match, link=replace(match.link, source=name), source=node)
            if name not in self.roles.busy:
                return self._follow(argument, history, match.extended(through=(name,)))
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add) and match.may_add:
            match = match.adding(node)
            # The right operand first: it runs last, so a norm there overtakes nothing.
            if found := self._follow(node.right, [], match):
                return found
            for value, other in (node.left, node.right), (node.right, node.left):
                past = self._side_calls(other)
                if past is not None and (found := self._follow(value, history, match.extended(past=past))):
                    return found
        return None

    def _follow_variable(self, name: str, history: list[ast.stmt], match: _Match) -> _Match | None:
        if not history:
            return None
        statement = history[-1]
        if (assignment := _assignment(statement)) and assignment[0] == name:
            return self._follow(assignment[1], history, match)
        match statement:
            case ast.AugAssign(target=ast.Name(id=target), op=ast.Add(), value=other) if target == name:
                past = self._side_calls(other)
                if past is None or not match.may_add or _names(other, name):
                    return None
                return self._follow_variable(name, history[:-1], match.adding(statement).extended(past=past))
        crossed = self._cross(name, statement, match)
        return crossed and self._follow_variable(name, history[:-1], crossed)

    def _cross(self, name: str, statement: ast.stmt, match: _Match) -> _Match | None:
        """Steps back over a statement that leaves the variable as it is."""
        if isinstance(statement, ast.If) and _is_plain_test(statement.test):
            crossed = None if _names(statement.test, name) else match
            for inner in statement.body + statement.orelse:
                crossed = crossed and self._cross(name, inner, crossed)
            return crossed
        if assignment := _assignment(statement):
            target, value = assignment
            if not _names(statement, name):
                past = self._side_calls(value)
                return None if past is None else match.extended(past=past)
            match self._child_call(value):
                case (child, ast.Name(id=source)) if target == source and child not in self.roles.busy:
                    return match.extended(through=(child,))
        return None

    def _is_last_use(self, name: str, statement: ast.stmt) -> bool:
        """Whether the value that `statement` reads from a variable is read nowhere else from there on."""
        reads = [node for node in _names(statement, name) if isinstance(node.ctx, ast.Load)]
        if len(reads) != 1 or any(isinstance(n, _NESTED_SCOPES) and _names(n, name) for n in self.nodes):
            return False
        assignment = _assignment(statement)
        if isinstance(statement, ast.Return) or (assignment and assignment[0] == name):
            return True
        loops = [node for node in self.nodes if isinstance(node, ast.For | ast.While)]
        position = reads[0].lineno, reads[0].col_offset
        return not any(statement in ast.walk(loop) for loop in loops) and all(
            (node.lineno, node.col_offset) <= position for node in _names(self.method, name)
        )


class _Router(ast.NodeTransformer):
    def __init__(self, owner: str, layer_calls: set[ast.Call], matches: dict[ast.Call, _Match]) -> None:
        self.owner, self.layer_calls, self.readers = owner, layer_calls, matches
        self.sources = {match.source: match.link for match in matches.values()}
        self.adds = {match.add for match in matches.values()}

    def _step(self, name: str, *arguments: ast.expr) -> ast.Call:
        method = ast.Attribute(ast.Name(self.owner, ast.Load()), f"_mabn_{name}", ast.Load())
        return ast.Call(method, list(arguments), [])

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if link := self.sources.get(node):
            through, past = (
                ast.Tuple([ast.Constant(name) for name in names], ast.Load())
                for names in (link.through, link.past)
            )
            call = self._step("defer", node.func, *node.args, through, past)
        elif node in self.layer_calls:
            call = self._step("call", node.func, *node.args)
        elif node not in self.readers:
            return node
        elif isinstance(node.func, ast.Attribute) and not node.args:
            call = self._step("activate", ast.Constant(node.func.attr), node.func.value)
        else:
            call = self._step("activate", node.func, *node.args)
            call.keywords = node.keywords
        return ast.copy_location(call, node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if node not in self.adds:
            return node
        return ast.copy_location(self._step("add", node.left, node.right, ast.Constant(False)), node)

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        self.generic_visit(node)
        if node not in self.adds or not isinstance(node.target, ast.Name):
            return node
        total = self._step("add", ast.Name(node.target.id, ast.Load()), node.value, ast.Constant(True))
        return ast.copy_location(ast.Assign([node.target], total), node)
