"""On ``PYTHONPATH``, this gives a script's processes the stand-in kernels."""

import support.old_bitsandbytes  # noqa: F401
