"""Linear models on data larger than memory, on threads or a dask cluster."""

import lazy_loader

__version__ = "0.1.0"

# The public names are listed in the stub. They load on first use, so that a worker or
# `dgd --help` pays only for what it needs.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
