"""Artifacts, stored under the hash of what made them."""

from enginegate.store.store import Artifact, Store

__all__ = ["Artifact", "Store"]
