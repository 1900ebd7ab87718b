"""Under a real mpirun."""

from pathlib import Path

from launch import run_python


def test_two_ranks_train_as_one_process_would():
    assert run_python(Path(__file__).with_name("on_ranks.py"), ranks=2).count("is through") == 2
