"""Errors that are the user's to fix."""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

_LONGEST = 300  # characters of others' text in a message


class BidrayError(Exception):
    """A problem with a setting, a file or the machine. The message is one line that names the cause and the fix."""


class StorageError(BidrayError):
    """A disk or an object store failed or refused an operation. It does not imply that the stored data is corrupt."""


def unknown(kind: str, name: str, known: Iterable[str]) -> BidrayError:
    """The error for a name that is not among `known`, pointing to the nearest one."""
    names = sorted(known)
    nearest = get_close_matches(name[:_LONGEST].lower(), names, n=1, cutoff=0.5)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(names)}"
    return BidrayError(f"unknown {kind} {name[:_LONGEST]!r}; {hint}")


def brief(error: object) -> str:
    """Another library's message, fit to stand inside one of ours."""
    return " ".join(str(error).split())[:_LONGEST]


def damaged(what: str, error: object) -> BidrayError:
    cause = f"the key {error} is missing" if isinstance(error, KeyError) else error
    return BidrayError(f"{what} is damaged ({brief(cause)}); restore it or make it again")


@contextmanager
def translate_os_errors(operation: str, target: object) -> Iterator[None]:
    """Raise an `OSError` of the block as a `StorageError` that says "cannot `operation` `target`"."""
    try:
        yield
    except OSError as error:
        retry_advice = "repeat the command, with --resume where it has one"
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            message = f"the disk is full: no space left to {operation} {target}; free some and {retry_advice}"
        else:
            cause = os.strerror(error.errno) if error.errno else brief(error)
            message = f"cannot {operation} {target} ({cause}); fix that and {retry_advice}"
        raise StorageError(message) from error
