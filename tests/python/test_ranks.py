"""Under a real mpirun and a real torchrun."""

from pathlib import Path

import pytest
from launch import run_python


@pytest.mark.parametrize(("launcher", "stride"), [("mpirun", 1), ("torchrun", 5)])
def test_two_ranks_train_as_one_process_would(launcher, stride):
    output = run_python(Path(__file__).with_name("on_ranks.py"), stride, ranks=2, launcher=launcher)
    assert output.count("is through") == 2
