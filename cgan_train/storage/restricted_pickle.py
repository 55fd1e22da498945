"""Evaluates a pickle without importing, instantiating or calling anything that it names.

`pickletools` decodes the opcodes, and this module builds plain data from them. The caller's allow-list maps
qualified names to functions of its own. Every other object becomes a `Placeholder`.
"""

import pickletools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from io import BytesIO
from typing import Any

MAX_OPCODE_COUNT = 5_000_000

_CONSTANTS: dict[str, object] = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = frozenset((
    "INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT",
    "STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8",
    "BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8",
))  # fmt: skip
_MAX_NAME_LENGTH = 200


class SizeLimitError(Exception):
    """The input exceeds a limit, which the message states."""


@dataclass(frozen=True)
class GlobalName:
    """A reference to a class, function or constant, such as `torch.FloatStorage`. It is never resolved."""

    name: str


class Placeholder(dict[Any, Any]):
    """Replaces an object that is not on the allow-list. Its state is discarded; a dict subclass keeps its items."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name


class RestrictedUnpickler:
    """`load_persistent` receives each persistent id. A malformed pickle raises ValueError, LookupError or TypeError."""

    def __init__(self, allow_list: Mapping[str, Callable[..., object]], load_persistent: Callable[[Any], object]):
        self._allow_list, self._load_persistent = allow_list, load_persistent
        self._remaining_work = MAX_OPCODE_COUNT
        self._stack: list[Any] = []
        self._outer_stacks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def load(self, stream: BytesIO) -> Any:
        """Evaluate one pickle, and leave `stream` at its end."""
        self._stack, self._outer_stacks, self._memo = [], [], {}
        for opcode, argument, _ in pickletools.genops(stream):
            self._count_work(1)
            self._execute(opcode.name, argument)
        return self._stack.pop()

    def call(self, function: object, arguments: tuple[Any, ...]) -> object:
        """Apply the allow-listed replacement for `function`, or return a placeholder for its result."""
        name = function.name if isinstance(function, GlobalName | Placeholder) else "object"
        if not isinstance(function, GlobalName) or name not in self._allow_list:
            return Placeholder(name)
        # Memoized arguments can be passed many times, so copying them counts against the limit.
        self._count_work(len(arguments))
        self._count_work(sum(len(argument) for argument in arguments if isinstance(argument, list | tuple)))
        return self._allow_list[name](*arguments)

    def _count_work(self, count: int) -> None:
        self._remaining_work -= count
        if self._remaining_work < 0:
            raise SizeLimitError(f"its pickle has more than {MAX_OPCODE_COUNT:,} opcodes")

    def _execute(self, opcode: str, argument: Any) -> None:
        match opcode:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                index = len(self._memo) if argument is None else argument
                if index not in range(2**32):
                    raise ValueError("a memo index is out of range")
                self._memo[index] = self._stack[-1]
            case "MARK":
                self._outer_stacks.append(self._stack)
                self._stack = []
            case "POP" | "BUILD":  # BUILD would pass the popped state to __setstate__.
                self._stack.pop()
            case "POP_MARK":
                self._pop_to_mark()
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._pop(1) if opcode == "APPEND" else self._pop_to_mark()
                if isinstance(self._stack[-1], list):
                    self._stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._pop(2) if opcode == "SETITEM" else self._pop_to_mark()
                if not isinstance(self._stack[-1], dict):
                    raise ValueError(f"{opcode} is applied to {type(self._stack[-1]).__name__}")
                self._stack[-1].update(build_dict(zip(items[::2], items[1::2], strict=True)))
            case _:
                value = self._build_value(opcode, argument)  # This may replace self._stack.
                self._stack.append(value)

    def _build_value(self, opcode: str, argument: Any) -> object:
        if opcode in _LITERALS:
            return argument
        if opcode in _CONSTANTS:
            return _CONSTANTS[opcode]
        match opcode:
            case "GET" | "BINGET" | "LONG_BINGET":
                return self._memo[argument]
            case "EMPTY_LIST":
                return []
            case "EMPTY_DICT":
                return {}
            case "TUPLE":
                return tuple(self._pop_to_mark())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._pop(int(opcode[-1])))
            case "GLOBAL" | "STACK_GLOBAL":
                parts = argument.split(" ", 1) if opcode == "GLOBAL" else self._pop(2)
                return GlobalName(".".join(part[:_MAX_NAME_LENGTH] for part in parts))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                function, arguments, *_ = self._pop(3 if opcode == "NEWOBJ_EX" else 2)
                if not isinstance(arguments, tuple):
                    raise ValueError(f"the arguments of {opcode} are not a tuple")
                return self.call(function, arguments)
            case "BINPERSID":
                return self._load_persistent(self._stack.pop())
            case "EMPTY_SET":
                return Placeholder("set")
            case "FROZENSET" | "OBJ" | "INST":
                self._pop_to_mark()
                return Placeholder("frozenset" if opcode == "FROZENSET" else "object")
        raise ValueError(f"torch.save does not write the pickle opcode {opcode}")

    def _pop(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _pop_to_mark(self) -> list[Any]:
        items, self._stack = self._stack, self._outer_stacks.pop()
        return items


def build_dict(items: Any = ()) -> dict[object, object]:
    """Build a dict from (key, value) pairs. Keys whose hashing could take unbounded time are replaced."""

    def is_plain_key(key: object) -> bool:
        return isinstance(key, str | bytes | float | None) or (isinstance(key, int) and key.bit_length() <= 60)

    if not isinstance(items, list | tuple | zip):
        raise ValueError(f"a dict is built from {type(items).__name__}")
    return {key if is_plain_key(key) else object(): value for key, value in items}
