"""One message for a full disk, whichever library was writing."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from polymoe.errors import UserError

_REASONS = [os.strerror(number) for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]


class DiskFull(UserError, OSError):
    pass


@contextmanager
def naming_full_disk(place: object) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if (reason := _reason(error)) is None:
            raise
        raise DiskFull(
            f"{place}: cannot be written ({reason}). Free some space, and run the same command again."
        ) from error


def _reason(error: BaseException | None) -> str | None:
    """PyTorch hides the system's error behind one of its own, and libraries in Rust keep only its text."""
    if error is None:
        return None
    return next((reason for reason in _REASONS if reason in str(error)), None) or _reason(error.__context__)
