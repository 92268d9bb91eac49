"""On ``PYTHONPATH``, this gives each of a script's processes the simulated GPU."""

from support import sim_gpu

sim_gpu.install()
