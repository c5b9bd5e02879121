"""The modules whose functions the controller calls in workers. `launch.remote` says why it does not import them."""

from typing import TYPE_CHECKING

from enginegate.launch.remote import RemoteModule

if TYPE_CHECKING:
    from enginegate.backends import engine_worker
    from enginegate.launch import this_rank
    from enginegate.modeling import loading, synthetic
    from enginegate.modeling.reference import reference_worker
else:
    engine_worker = RemoteModule("enginegate.backends.engine_worker")
    loading = RemoteModule("enginegate.modeling.loading")
    reference_worker = RemoteModule("enginegate.modeling.reference.reference_worker")
    synthetic = RemoteModule("enginegate.modeling.synthetic")
    this_rank = RemoteModule("enginegate.launch.this_rank")

__all__ = ["engine_worker", "loading", "reference_worker", "synthetic", "this_rank"]
