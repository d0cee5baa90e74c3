"""Parse a pickle into a description of what it would do. Nothing is imported, called or hashed."""

import io
import pickletools
from dataclasses import dataclass, field
from typing import IO, Any, cast

from tensorkeep.formats.budget import MAX_OPCODES, UnreadableError


@dataclass(frozen=True, slots=True)
class Name:
    """A class or function that the pickle refers to."""

    dotted: str


@dataclass(eq=False, slots=True)
class Call:
    """An object that the pickle would make by a call, and what it would then put into it."""

    target: Any
    args: tuple[Any, ...] = ()
    state: Any = None
    items: list[Any] = field(default_factory=list)
    pairs: list[tuple[Any, Any]] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Persistent:
    """A reference to something outside the pickle, such as a tensor's storage."""

    id: Any


@dataclass(frozen=True)
class Pickle:
    """A parsed pickle: its value, its length in bytes, and its references to storages."""

    root: Any
    size: int
    persistent: list[Persistent]


DICT, SET = Name("builtins.dict"), Name("builtins.set")

_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


class _Clipped(io.RawIOBase):
    """A file whose `read` allocates no more than the file holds, whatever length is asked for."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file, self._size = file, size

    def read(self, size: int = -1) -> bytes:
        return self._file.read(min(size, self._size))

    def readline(self, size: int | None = -1) -> bytes:
        return self._file.readline(1 << 20)

    def tell(self) -> int:
        return 0  # Asked for at every opcode and unused; on a real file it is a system call.


def parse(file: IO[bytes], file_size: int) -> Pickle:
    """Read one pickle from the file's position, and leave the file just after it."""
    start = file.tell()
    machine = _Machine()
    opcodes = pickletools.genops(cast(IO[bytes], _Clipped(file, file_size)))
    for count, (opcode, argument, _) in enumerate(opcodes):
        if count == MAX_OPCODES:
            raise UnreadableError(
                f"holds more than {MAX_OPCODES:,} pickle instructions; keep bulk data in tensors"
            )
        machine.step(opcode.name, argument)
    return Pickle(machine.stack.pop(), file.tell() - start, machine.persistent)


class _Machine:
    """Pickle's stack machine, which records calls instead of making them."""

    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.persistent: list[Persistent] = []
        self._outer: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def step(self, opcode: str, argument: Any) -> None:
        if opcode in _LITERALS:
            self.stack.append(argument)
            return
        match opcode:
            case "BINPUT" | "LONG_BINPUT" | "PUT":
                self._memo[argument] = self.stack[-1]
            case "MEMOIZE":
                self._memo[len(self._memo)] = self.stack[-1]
            case "MARK":
                self._outer.append(self.stack)
                self.stack = []
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._take(1) if opcode == "APPEND" else self._since_mark()
                target = self.stack[-1]
                (target if isinstance(target, list) else target.items).extend(items)
            case "SETITEM" | "SETITEMS":
                pairs = _paired(self._take(2) if opcode == "SETITEM" else self._since_mark())
                self.stack[-1].pairs.extend(pairs)
            case "BUILD":
                state = self.stack.pop()
                self.stack[-1].state = state
            case "POP" if self.stack:
                self.stack.pop()
            case "POP" | "POP_MARK":
                self._since_mark()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                value = self._make(opcode, argument)
                self.stack.append(value)

    def _make(self, opcode: str, argument: Any) -> Any:
        match opcode:
            case "BINGET" | "LONG_BINGET" | "GET":
                return self._memo[argument]
            case "TUPLE":
                return tuple(self._since_mark())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._take(int(opcode[-1])))
            case "REDUCE" | "NEWOBJ":
                target, args = self._take(2)
                return _call(target, args)
            case "NEWOBJ_EX":
                target, args, keywords = self._take(3)
                return Call(target, (_call(target, args).args, keywords))
            case "BINPERSID":
                self.persistent.append(Persistent(self.stack.pop()))
                return self.persistent[-1]
            case "EMPTY_LIST":
                return []
            case "LIST":
                return list(self._since_mark())
            case "EMPTY_DICT":
                return Call(DICT)
            case "DICT":
                return Call(DICT, pairs=_paired(self._since_mark()))
            case "EMPTY_SET":
                return Call(SET)
            case "FROZENSET":
                return Call(Name("builtins.frozenset"), items=self._since_mark())
            case "GLOBAL":
                return _name(*argument.split(" ", 1))
            case "STACK_GLOBAL":
                return _name(*self._take(2))
            case "INST":
                return Call(_name(*argument.split(" ", 1)), tuple(self._since_mark()))
            case "OBJ":
                target, *args = self._since_mark()
                return Call(target, tuple(args))
            case "STRING" | "BINSTRING" | "SHORT_BINSTRING":
                # Python 2 has one type for text and bytes; this decoding loses neither.
                return argument.encode("latin-1").decode("utf-8", "surrogateescape")
            case "BYTEARRAY8":
                return bytes(argument)
            case "DUP":
                return self.stack[-1]
            case _ if opcode in _CONSTANTS:
                return _CONSTANTS[opcode]
        raise ValueError(f"torch.save never writes the instruction {opcode}")

    def _take(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _since_mark(self) -> list[Any]:
        items, self.stack = self.stack, self._outer.pop()
        return items


def _paired(items: list[Any]) -> list[tuple[Any, Any]]:
    return list(zip(items[::2], items[1::2], strict=True))


def _call(target: Any, args: Any) -> Call:
    if not isinstance(args, tuple):
        raise TypeError("a call's arguments are not a tuple")
    return Call(target, args)


def _name(module: Any, name: Any) -> Name:
    if not (isinstance(module, str) and isinstance(name, str)) or len(module) + len(name) > 1000:
        raise TypeError("a class has no proper name")
    renamed = {"__builtin__": "builtins", "copy_reg": "copyreg"}
    return Name(f"{renamed.get(module, module).replace('numpy.core', 'numpy._core')}.{name}")
