"""The commands of ``fsdp-lowbit-state``, as functions. They need one process and no GPU."""

from fsdp_lowbit_state.tools.comparison import Comparison, diff
from fsdp_lowbit_state.tools.conversion import Conversion, convert
from fsdp_lowbit_state.tools.inspection import Summary, inspect
from fsdp_lowbit_state.tools.verification import Verdict, verify

__all__ = [
    "Comparison",
    "Conversion",
    "Summary",
    "Verdict",
    "convert",
    "diff",
    "inspect",
    "verify",
]
