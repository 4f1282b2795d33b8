"""The tensor-core models against dot products that were measured on GPUs."""

import os
import subprocess


def test_the_measured_dot_products_match_bit_for_bit(guardbit, shared_data):
    done = subprocess.run(
        [guardbit.program.parent / "tests" / "test_ops", "[measured]"],
        env=os.environ | {"GUARDBIT_TENSOR_CORES": str(shared_data / "tensor-cores")},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout
    # One for the folder, and one for each set.
    assert "9 assertions in 1 test case" in done.stdout
