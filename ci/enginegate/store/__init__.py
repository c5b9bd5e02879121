"""Artifacts, stored under the hash of what made them."""

from enginegate.store.keys import key_of
from enginegate.store.store import Artifact, Store

__all__ = ["Artifact", "Store", "key_of"]
