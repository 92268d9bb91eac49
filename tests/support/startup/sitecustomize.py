"""On ``PYTHONPATH``, this gives the examples' processes the stand-in kernels."""

import support.old_bitsandbytes  # noqa: F401
