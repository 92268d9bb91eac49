from fsdp_lowbit_state.cli import run

run()
