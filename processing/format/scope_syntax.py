"""The scopes in an op's name: how we write ours, and how everyone's are read back.

    jit(step)/transpose(jvp([GPT]))/blocks.1[Block]/embed[Embed.attend]/dot_general

Our scopes are `name[Class]` or `name[Class.method]`. A root has no name, or one after `^`. Its
class may be followed by a variant, as in `[GPT~2]`, which says which of the record's entries apply.
A user's scope that would be misread is escaped, and has `%` for a class.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple
from urllib.parse import unquote

from nnxprof.processing.base.paths import path_part

# Around `nnx.Optimizer.update`.
OPTIMIZER_SCOPE = "[nnxprof.optimizer]"
# In a name, for the part that differs between modules that cannot be told apart: `blocks.*`.
ANY = "*"
# Every tagged name contains this word; see `tagged`.
TAG_WORD = "nnxprof"

# XLA cuts a name off at "@" and joins merged names with ";". XProf drops a name with ":", and a
# TraceMe ends at "#". The others are syntax, JAX's or ours.
_RESERVED = re.compile(r"""[@:/;#%()\[\].^~=,'"\\\s\x00-\x1f\ud800-\udfff]""")
# A class starts with a capital, or has its first letter escaped. So "expert[a]" is a user's scope.
_WORD = r"[^\[\].~=,'\s]"
_OURS = re.compile(rf"(\^?)([^\[\]]*)\[([A-Z_%]{_WORD}*)(?:~(\d{{1,9}}))?(?:\.({_WORD}+))?\]")
_VARIANT = re.compile(rb"~(\d{1,9})[\].]")
# In an instruction's own name, XLA turns the "~" into "_".
_TAG = re.compile(r"[~_]nnxprof([0-9a-f]{12})")
_WRAPPED = re.compile(r"(\w+)\((.*)\)", re.DOTALL)
_EINSUM = re.compile(r"[\w., ]*->[\w. ]*|(?:\.\.\.)?[A-Za-z]+(?:,(?:\.\.\.)?[A-Za-z]+)+")
_ALTERED = re.compile(r"[@;\ud800-\udfff]")
_NO_CLASS = "%"
# Equinox names each layer by its class alone, which tells less than the call stack does.
_EQUINOX = "eqx.nn."
_BRANCH = re.compile(r"branch_\d+_fun")
_DELIMITERS = re.compile(r"[()\[\]/;]")

_TRANSFORMS = {"jvp", "transpose", "vmap"}  # These wrap the scope that follows them.
_FUNCTIONS = {"jit", "pjit", "pmap", "xla_pmap"}  # These wrap a function's name.
_CALLS = {
    "checkpoint",
    "closed_call",
    "core_call",
    "custom_jvp_call",
    "custom_lin",
    "custom_vjp_call",
    "custom_vjp_call_jaxpr",
    "eval_jaxpr",
    "platform",
    "remat",
    "remat2",
    "rematted_computation",
    "shard_map",
    "while",
}

_LONGEST = 8000  # Of the names that XLA merged, only those within this many characters are read.

_remembered = lru_cache(maxsize=1 << 15)


class Scope(NamedTuple):
    """One scope. Those of Linen, Haiku, Equinox and `jax.named_scope` have only a name."""

    name: str
    class_name: str | None = None
    method: str | None = None  # None is `__call__`.
    root: bool = False
    variant: int = 1


class OpName(NamedTuple):
    """An op's name, without JAX's own segments."""

    scopes: tuple[Scope, ...]
    differentiated: bool = False
    transposed: bool = False
    rematerialised: bool = False
    optimizer: bool = False


def escape(text: str) -> str:
    """`text` with nothing in it that XLA, XProf or `parse` would act on."""
    return _RESERVED.sub(lambda m: _percent(m[0]), text)


def module_scope(keys: tuple[str, ...], class_name: str, method: str = "__call__") -> str:
    """The scope of the module at `keys` below its parent: `("blocks", "1")` gives `blocks.1`."""
    name = ".".join(map(escape, keys)) or "_"  # An empty name would make it a root.
    return f"{name}[{_class(class_name)}{_method_suffix(method)}]"


def root_scope(name: str, class_name: str, method: str = "__call__", variant: int = 1) -> str:
    """The scope of a module that has no parent."""
    prefix = "" if name == class_name else f"^{escape(name)}"
    return f"{prefix}[{_class(class_name)}{_variant_suffix(variant)}{_method_suffix(method)}]"


@_remembered
def plain_scope(name: str) -> str:
    """A scope with no class, written so that `parse` gives it back: `while` as `while[%]`."""

    def written(part: str) -> str:
        contexts = (f"f/{part}/op", f"f/a/{part}/b/op")
        survives = all(Scope(part) in x.scopes for each in contexts for x in parse(each)[:1])
        is_safe = survives and _is_balanced(part) and not _ALTERED.search(part)
        return part if is_safe or not part else f"{escape(part)}[{_NO_CLASS}]"

    return "/".join(map(written, name.split("/")))


@_remembered
def without_our_syntax(scope: str) -> str:
    """What would stand in place of a scope with names off: nothing, or the user's own name."""
    if scope == OPTIMIZER_SCOPE:
        return ""
    parts = [(part, _OURS.fullmatch(part)) for part in scope.split("/")]
    return "/".join(
        unquote(ours[2]) if ours else part
        for part, ours in parts
        if not ours or ours[3] == _NO_CLASS
    )


def root_key(name: str, variant: int) -> str:
    """A root's key in the record, with which those of its descendants start."""
    return path_part(name) + _variant_suffix(variant)


def numbered(name: str, number: int) -> str:
    """`GPT` for the first model or program of that name, and `GPT (2)` for the second."""
    return name if number == 1 else f"{name} ({number})"


def variants_in(xplane: bytes) -> set[int]:
    """Return the variants that a trace's names refer to, and perhaps some more."""
    return {1, *map(int, set(_VARIANT.findall(xplane)))}


def tagged(arguments: Sequence[str], tag: str) -> list[str]:
    """The names of a program's arguments, with the tag that ties the program to its record.

    Like a scope, an argument's name is only metadata, and it survives compilation and caching.
    A TPU's compiler renames those that go straight into a loop, so both ends have the tag.
    """
    ends = (0, len(arguments) - 1)
    return [f"{name}~nnxprof{tag}" if at in ends else name for at, name in enumerate(arguments)]


def program_ending(tag: str) -> str:
    """Return the tag as a suffix for a program's name. `untagged` takes it off."""
    return f"_nnxprof{tag}"


def untagged(name: str) -> tuple[str, str | None]:
    """`name` without a tag, and the tag."""
    match = TAG_WORD in name and _TAG.search(name)
    return (name[: match.start()] + name[match.end() :], match[1]) if match else (name, None)


def tags_in(xplane: bytes) -> set[str]:
    return set(map(bytes.decode, re.findall(rb"~nnxprof([0-9a-f]{12})", xplane)))


def _class(name: str) -> str:
    return (
        escape(name) if re.match("[A-Z_]", name) else _percent(name[:1] or "_") + escape(name[1:])
    )


def _percent(text: str) -> str:
    return "".join(f"%{byte:02X}" for byte in text.encode(errors="replace"))


def _method_suffix(method: str) -> str:
    return "" if method == "__call__" else f".{escape(method)}"


def _variant_suffix(variant: int) -> str:
    return "" if variant == 1 else f"~{variant}"


@_remembered
def parse(op_name: str) -> tuple[OpName, ...]:
    """The names in `op_name`: several for ops that XLA merged, none for a parameter's."""
    if len(op_name) > _LONGEST:  # The time to parse a name can grow with the square of its length.
        op_name = op_name[:_LONGEST].rpartition(";")[0]
    if ";" not in op_name:
        stack, slash, primitive = op_name.rpartition("/")
        if not slash:
            return ()
        if primitive in ("remat2", "add_any"):  # A remat's own ops lack its segment.
            return parse(f"{stack}/checkpoint/op")
        if primitive != "op" and primitive.isidentifier():  # Many ops differ in nothing else.
            return parse(f"{stack}/op")
    first, *others = _split(op_name, ";")
    head = _split(first, "/")
    names = [head]
    for other in others:
        segments = _split(other, "/")
        # XLA leaves out the start that merged names share, but does not say how long it was.
        is_tail = segments[0] != head[0]
        names.append(head[: max(len(head) - len(segments), 1)] + segments if is_tail else segments)
    return tuple(dict.fromkeys(_parse_segments(name) for name in names if len(name) > 1))


def parse_scopes(scopes: str) -> OpName:
    """Scopes that are joined by "/" with no op after them, as in the mark of an un-jitted call."""
    return _parse_stack(tuple(_split(scopes[:_LONGEST], "/")))


def _parse_segments(segments: list[str]) -> OpName:
    ends_in_scope = _OURS.fullmatch(segments[-1]) or _WRAPPED.fullmatch(segments[-1])
    return _parse_stack(tuple(segments if ends_in_scope else segments[:-1]))


@_remembered
def _parse_stack(segments: tuple[str, ...]) -> OpName:
    """Parse a name without its primitive. Many ops share such a name, so the result is cached."""
    segments = _without_remats_echoes(_without_jvps_echoes(_without_echoes(segments)))
    scopes: list[Scope] = []
    transformed_at: dict[Scope, int] = {}
    seen: set[str] = set()
    unwrapped = [_unwrap(segment) for segment in segments]
    texts = ["", *(text for text, _ in unwrapped), ""]
    for before, (text, transforms), after in zip(texts, unwrapped, texts[2:], strict=False):
        seen |= transforms
        if text in (OPTIMIZER_SCOPE, "rematted_computation"):
            seen.add(text)
        if text == OPTIMIZER_SCOPE or _is_jax_segment(text, before, after):
            continue
        for scope in map(_scope, text.split("/")):
            # The backward pass of a remat repeats the path from its first transformed scope.
            if "jvp" in transforms and "transpose" in seen:
                del scopes[transformed_at.setdefault(scope, len(scopes)) :]
            if scope.name:
                scopes.append(scope)
    return OpName(
        tuple(scopes),
        differentiated="jvp" in seen,
        transposed="transpose" in seen,
        rematerialised="rematted_computation" in seen,
        optimizer=OPTIMIZER_SCOPE in seen,
    )


def _without_echoes(segments: tuple[str, ...]) -> tuple[str, ...]:
    """Cuts off the tail that XLA or JAX repeats in some names, which would pass for scopes."""
    for index, (segment, after) in enumerate(pairwise(segments)):
        # XLA names some of a loop's own ops by the loop's whole name twice. In JAX 0.10, the
        # random number generator's ops get the name of the Python function that called it.
        if (segment == "while" and after == segments[0]) or "jit(_threefry_" in segment:
            return segments[: index + 1]
    return segments


def _without_jvps_echoes(segments: tuple[str, ...]) -> tuple[str, ...]:
    """A differentiated scan repeats the scopes around a `custom_jvp`: `body/a/b/a/b/jit(relu)`."""
    if "body" not in segments or not any("jvp(" in segment for segment in segments):
        return segments
    kept, start = list(segments[: segments.index("body")]), 0
    for segment in segments[len(kept) :]:
        if segment.startswith("jit("):
            run = kept[start:]
            # Each scan adds at most one echo. A lone name without a class, as in `mlp/mlp`, is
            # more often a real scope of its parent's name, unless `relu` follows it.
            is_likely = segment.startswith("jit(relu") or len(set(run)) > 1 or "[" in "".join(run)
            for times in range(kept.count("body") + 1, 1, -1) if is_likely else ():
                if run == run[: len(run) // times] * times:
                    del kept[start + len(run) // times :]
                    break
        kept.append(segment)
        if segment in ("body", "closed_call", "checkpoint") or segment.startswith("jit("):
            start = len(kept)
    return tuple(kept)


def _without_remats_echoes(segments: tuple[str, ...]) -> tuple[str, ...]:
    """In a loop's backward pass, a remat has the scopes around it twice: `a/b/a/b/checkpoint`."""
    if "checkpoint" not in segments:
        return segments
    kept: tuple[str, ...] = ()
    for segment in segments:
        if segment == "checkpoint" and any("transpose(" in each for each in kept):
            lengths = (n for n in range(len(kept) // 2, 0, -1) if kept[-n:] == kept[-2 * n : -n])
            kept = kept[: len(kept) - next(lengths, 0)]
        kept += (segment,)
    return kept


@_remembered
def _unwrap(segment: str) -> tuple[str, frozenset[str]]:
    transforms = set()
    while (match := _WRAPPED.fullmatch(segment)) and match[1] in _TRANSFORMS:
        transforms.add(match[1])
        segment = match[2]
    return segment, frozenset(transforms)


@_remembered
def _is_jax_segment(text: str, before: str, after: str) -> bool:
    if match := _WRAPPED.fullmatch(text):
        return match[1] in _FUNCTIONS
    # "body" and "cond" are also fair names for a module.
    if text in ("body", "body_pred", "cond") and before == "while":
        return True
    if text == "cond":
        return bool(_BRANCH.fullmatch(after))
    if _EINSUM.fullmatch(text):  # Its result has no letter that its operands lack.
        operands, _, result = text.partition("->")
        return set(result) <= {*operands, ".", " "}
    return text in _CALLS or text.startswith(_EQUINOX) or bool(_BRANCH.fullmatch(text))


@_remembered
def _scope(text: str) -> Scope:
    match = _OURS.fullmatch(text)
    if not match:
        return Scope(text)
    marker, name, class_name, variant, method = match.groups()
    if class_name == _NO_CLASS:
        return Scope(unquote(name))
    return Scope(
        unquote(name or class_name),
        unquote(class_name),
        method and unquote(method),
        root=bool(marker) or not name,
        variant=int(variant or 1),
    )


def _split(text: str, separator: str) -> list[str]:
    """Splits outside brackets, or everywhere if a user's scope left them unbalanced."""
    if separator not in text:
        return [text]
    if all(map(_is_balanced, pieces := text.split(separator))):
        return pieces
    parts, depth, start = [], 0, 0
    for match in _DELIMITERS.finditer(text):
        if match[0] in "([":
            depth += 1
        elif match[0] in ")]":
            depth -= 1
        elif match[0] == separator and depth == 0:
            parts.append(text[start : match.start()])
            start = match.end()
    return [*parts, text[start:]] if depth == 0 else text.split(separator)


@_remembered
def _is_balanced(text: str) -> bool:
    return text.count("(") + text.count("[") == text.count(")") + text.count("]")
