"""Opens an xplane file, or says what it is instead."""

import codecs
import gzip
import io
import zlib

from nnxprof.processing.base import storage
from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.base.storage import LARGEST_BYTES
from nnxprof.processing.xplane.space import Space, read_space
from nnxprof.processing.xplane.wire import Allowance, Damaged, Truncated

LARGEST_RATIO = 100  # Real traces compress about fivefold.
_AT_ANY_RATIO_BYTES = 8 << 20

_GZIP = b"\x1f\x8b"
_PLANE_NAMES = (b"/host:", b"/device:", b"Task Environment")


def open_space(file: str) -> Space:
    """Whatever is whole in `file`. Errors name the file."""
    if storage.size(file) > LARGEST_BYTES:
        raise NnxprofError(
            f"{file} is over {LARGEST_BYTES >> 30} GiB, which is more than JAX writes and than "
            "nnxprof reads. Check that it is an .xplane.pb file."
        )
    data = _stored(file)
    damage, allowance = None, Allowance(len(data))
    if data.startswith(_GZIP):
        data, damage = _decompress(file, data)
    if problem := _other_thing(data) if data or not damage else None:
        raise NnxprofError(f"{file} {problem}")
    try:
        space = read_space(data, allowance)
    except NnxprofError as error:
        raise NnxprofError(f"Cannot read {file}: {error}") from error
    space.damage = damage or space.damage
    if not any(plane.name for plane in space.planes):
        if space.damage and (damage or any(name in data[:256] for name in _PLANE_NAMES)):
            raise NnxprofError(f"{file} {explain(space.damage)}")
        raise NnxprofError(
            f"{file} is not an xplane. Give the .xplane.pb file that JAX wrote, or the logdir."
        )
    return space


def whole_xplane(file: str) -> bytes:
    """The bytes of a file that `open_space` has accepted, decompressed."""
    data = _stored(file)
    return _decompress(file, data)[0] if data.startswith(_GZIP) else data


def _stored(file: str) -> bytes:
    with storage.reporting(file), storage.open_file(file) as stream:
        return bytes(stream.read(LARGEST_BYTES if storage.is_url(file) else storage.size(file)))


def explain(damage: Damaged) -> str:
    """The rest of a sentence that starts with the file's name."""
    if isinstance(damage, Truncated):
        return (
            "is cut short: it is still being written, or a copy was interrupted. Wait for the "
            "capture to end, or copy the file again."
        )
    return f"is damaged: {damage}. Copy it again in binary mode, or record it again."


def _decompress(file: str, data: bytes) -> tuple[bytes, Damaged | None]:
    stored, whole = io.BytesIO(data), io.BytesIO()
    try:
        with gzip.GzipFile(fileobj=stored) as stream:
            while whole.write(stream.read1(1 << 20)):
                # By what was read so far, so that a file of zeros is refused at its start.
                limit = min(LARGEST_BYTES, _AT_ANY_RATIO_BYTES + LARGEST_RATIO * stored.tell())
                if whole.tell() > limit:
                    raise NnxprofError(
                        f"{file} decompresses to more than {LARGEST_RATIO} times its size or "
                        f"{LARGEST_BYTES >> 30} GiB, which no trace does. If it is one, decompress "
                        "it yourself and open the result."
                    )
    except EOFError:
        return whole.getvalue(), Truncated("its gzip stream ends early")
    except (OSError, zlib.error):
        return b"", Damaged("its gzip stream is corrupt")
    return whole.getvalue(), None


def _other_thing(data: bytes) -> str | None:
    head = data[:512]
    if not data:
        return "is empty. If the capture is still running, wait for it to end; else record again."
    if head.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the trace itself. Run `git lfs pull`."
    if head.lstrip()[:1] in (b"{", b"[") and (b"traceEvents" in head or b'"ph"' in head):
        return (
            "is a JSON trace, which holds no programs and so no module names. Give the "
            ".xplane.pb that JAX wrote beside it."
        )
    if b"brain.Event:" in head[:64]:
        return "is a TensorBoard event file, not a trace. Give the logdir instead."
    # An xplane begins with a line feed, and its lengths are never valid UTF-8 for long.
    converted = head.startswith((b"\r\n", b"\xff\xfe", b"\xfe\xff")) or _is_text(data[:4096])
    if converted and any(name in head.replace(b"\0", b"") for name in _PLANE_NAMES):
        return (
            "was mangled by a text conversion of its line ends or encoding. Copy the original "
            "again in binary mode; in Git, mark *.pb as binary."
        )
    return None


def _is_text(start: bytes) -> bool:
    try:
        return not codecs.getincrementaldecoder("utf-8")().decode(start).isascii()
    except UnicodeDecodeError:
        return False
