"""The fork server imports this, so that ranks start with all their libraries imported."""

import contextlib
import functools
import gc
import importlib
import importlib.metadata

_MODULES = [
    "torch._dynamo",
    "torch._inductor.compile_fx",
    "torch.distributed.tensor.parallel",
    "transformers.models.llama.modeling_llama",
    "transformers.trainer",
    "trl.trainer.dpo_trainer",
    "trl.trainer.sft_trainer",
    "support.any_optimizer",
    "support.frameworks",
    "support.rank_process",
    "support.resume",
]

# accelerate and transformers would parse a library's metadata each time they need its version.
importlib.metadata.version = functools.cache(importlib.metadata.version)

for _name in _MODULES:
    with contextlib.suppress(ImportError):  # the tests that need it will say so
        importlib.import_module(_name)

gc.freeze()  # or each collection in a rank would walk through, and so copy, all of this
