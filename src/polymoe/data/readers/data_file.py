"""One file of a source, which may be compressed or lie in a zip archive, as a stream of its plain bytes."""

import bz2
import errno
import gzip
import hashlib
import io
import lzma
import os
import shutil
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any
from zipfile import BadZipFile, ZipFile

from polymoe.errors import UserError

_CHUNK_BYTES = 1 << 20
_DAMAGE = (OSError, EOFError, BadZipFile, lzma.LZMAError, zlib.error)


def _strict(stream: Any) -> Any:
    """Python takes a damaged later stream for trailing bytes and ends there in silence. No public setting stops it."""
    stream._buffer.raw._trailing_error = ()
    return stream


def _zstd(stored: IO[bytes]) -> Any:
    import pyarrow as pa

    return io.BufferedReader(pa.CompressedInputStream(stored, "zstd"))


_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": lambda stored: _strict(bz2.BZ2File(stored)),
    ".xz": lambda stored: _strict(lzma.LZMAFile(stored)),  # noqa: SIM115
    ".zst": _zstd,
    ".zstd": _zstd,
}


@dataclass(frozen=True)
class DataFile:
    """The `path` of an archive's member goes on from the archive's, as in data.zip/train.csv."""

    path: Path
    archive: ZipFile | None = None
    member: str = ""

    def __str__(self) -> str:
        return str(self.path)

    @property
    def on_disk(self) -> Path:
        return self.path if self.archive is None else Path(str(self.archive.filename))

    @property
    def identity(self) -> tuple[Path, str]:
        """It is the same for every link to the file."""
        return Path(os.path.realpath(self.on_disk)), self.member

    @property
    def plain_path(self) -> Path:
        return self.path.with_suffix("") if self.path.suffix.lower() in _DECOMPRESSORS else self.path

    @property
    def extension(self) -> str:
        return self.plain_path.suffix.lower()

    @property
    def is_compressed(self) -> bool:
        return self.archive is not None or self.plain_path != self.path

    @contextmanager
    def open(self, seekable: bool = False) -> Iterator[IO[bytes]]:
        """To be `seekable`, a compressed file is unpacked into a temporary one."""
        with _naming_damage(self.path, self.is_compressed), ExitStack() as stack:
            stream = stack.enter_context(self._stored())
            if decompress := _DECOMPRESSORS.get(self.path.suffix.lower()):
                if not stream.peek(1):
                    raise EOFError("it is empty")
                stream = stack.enter_context(decompress(stream))
            if seekable and self.is_compressed:
                shutil.copyfileobj(stream, stream := stack.enter_context(TemporaryFile()), _CHUNK_BYTES)
                stream.seek(0)
            yield stream

    def verify(self, most_bytes: float = float("inf")) -> None:
        """Checksums come last, so damage in the middle would first show as a broken record."""
        if self.is_compressed:
            with self.open() as stream:
                while most_bytes > 0 and stream.read(_CHUNK_BYTES):
                    most_bytes -= _CHUNK_BYTES

    def digest(self) -> str:
        """Of the stored bytes, since unpacking would slow every start."""
        with _naming_damage(self.path, self.is_compressed), self._stored() as stored:
            return hashlib.file_digest(stored, "sha256").hexdigest()

    def _stored(self) -> Any:
        if self.archive is None:
            return self.path.open("rb")
        try:
            return self.archive.open(self.member)
        except (RuntimeError, UnicodeError):
            raise UserError(f"{self}: is encrypted, or packed in a way that Python cannot read. Unpack it.") from None


def zip_members(path: Path) -> list[DataFile]:
    """They share one open archive, whose index would otherwise be read again for each."""
    with _naming_damage(path, is_compressed=True), ExitStack() as stack:
        try:
            archive = ZipFile(stack.enter_context(path.open("rb")))
        except (NotImplementedError, UnicodeError) as error:
            raise BadZipFile(error) from None
        weakref.finalize(archive, stack.pop_all().close)
    names = [name for name in archive.namelist() if not name.endswith("/")]
    return [DataFile(path / name.replace("\\", "/").lstrip("/"), archive, name) for name in names]


@contextmanager
def _naming_damage(path: Path, is_compressed: bool) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        # The decompressors' OSErrors have no number. A zip's wrong offset is an invalid argument.
        if not is_compressed or getattr(error, "errno", None) not in (None, errno.EINVAL):
            cause = getattr(error, "strerror", None) or error
            raise UserError(f"{path}: cannot read the file ({cause}). Check it and its permissions.") from None
        raise UserError(
            f"{path}: the archive is damaged, or is not what its extension says ({str(error) or 'it ends early'}). "
            "Copy or download it again, or correct its name."
        ) from None
