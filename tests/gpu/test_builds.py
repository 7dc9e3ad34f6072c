import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


@pytest.mark.slow
def test_the_tests_launch_every_build_that_published_models_do():
    command = [sys.executable, "-m", "tests.gpu.builds"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert result.returncode == 0, result.stdout + result.stderr
    assert all(int(count) > 8 for count in re.findall(r" of (\d+) are", result.stdout) or [0])
