"""Keeps secrets out of URIs."""

import re

from bidray_envs.errors import BidrayError

_CREDENTIALS = re.compile(
    r"[^/@?:]*:(?!\d+/)[^?]*@|[^?]*\?(?:.*&)?(?:sig|[\w-]*(?:secret|token|password|key|signature))=", re.I
)


def refuse_credentials(text: str) -> None:
    """URIs end up in messages, manifests and job records, so one with a secret is refused, and not repeated."""
    if _CREDENTIALS.match(text.partition("://")[2]):
        raise BidrayError(
            "a URI holds credentials; remove them and give them in the environment"
            " (for S3, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY)"
        )
