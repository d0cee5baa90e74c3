"""A checkpoint registry for PyTorch teams. Start with `help(tensorkeep.Registry)`."""

import lazy_loader as _lazy_loader

# The names are listed in __init__.pyi. Each is imported when it is first used.
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
