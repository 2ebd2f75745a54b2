"""Local directories and object stores behind one interface: paths, atomic writes and output locks."""

from bidray_envs.storage.credentials import refuse_credentials
from bidray_envs.storage.location import Location
from bidray_envs.storage.output_lock import LOCK, claim, is_transient

__all__ = ["LOCK", "Location", "claim", "is_transient", "refuse_credentials"]
