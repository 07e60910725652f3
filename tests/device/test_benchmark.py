"""`python -m benchmarks.gpu` runs from end to end. No speed is asserted."""

import pytest

from tests.servers import ROOT, with_gpu
from tests.waiting import run


@pytest.mark.gpu
@pytest.mark.slow
def test_the_gpu_benchmark_checks_its_answers_and_writes_its_table(tmp_path):
    command, env = with_gpu("benchmarks.gpu")
    table = tmp_path / "table.md"
    finished = run(*command, "--brief", "--output", table, env=env, cwd=ROOT, timeout=380)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    rows = [line.split("|")[1:-1] for line in table.read_text().splitlines() if line[:1] == "|"][2:]
    assert [name.split()[0] for name, *_ in rows] == ["Warm-up", *["Computed"] * 4, "A"]
    assert all(float(rate.replace(",", "")) > 0 for row in rows for rate in row[1:4])
