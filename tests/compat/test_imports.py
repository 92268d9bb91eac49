"""The order of a program's imports does not matter, and neither does a missing ``fcntl``."""

import subprocess
import sys

PROGRAM = """
import sys, torch, torch._dynamo, torch.distributed.checkpoint.state_dict
sys.modules["fcntl"], real_fcntl = None, __import__("fcntl")
import fsdp_lowbit_state as ours

model = torch.nn.Linear(2, 2)
optimizer = ours.make_fsdp_checkpointable(torch.optim.AdamW(model.parameters()))
ours.save(sys.argv[1], model, optimizer)
ours.load(ours.latest(sys.argv[1]), model, optimizer)
assert "accelerate" not in sys.modules

sys.modules["fcntl"] = real_fcntl
from accelerate import Accelerator
from accelerate.utils import load_fsdp_optimizer
from transformers import Trainer, trainer

for function in (
    Accelerator.save_state, load_fsdp_optimizer, trainer.save_fsdp_model, Trainer._save_checkpoint
):
    assert function.__code__.co_filename.endswith("patching.py"), function
assert not hasattr(trainer.save_fsdp_model.__wrapped__, "__wrapped__"), "it was patched twice"
"""


def test_frameworks_that_are_imported_after_the_call_are_amended(tmp_path):
    done = subprocess.run([sys.executable, "-c", PROGRAM, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
