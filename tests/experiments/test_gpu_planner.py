"""The comparison of predicted and measured steps runs on the CPU."""

from experiments import gpu_planner
from experiments.support.harness import read_csv


def test_a_job_of_one_rank_and_one_of_several_are_measured_and_predicted(tmp_path, monkeypatch):
    jobs = [("model.layers=1", 1), ("model.layers=1 parallel.strategy=gp-halo", 4)]
    monkeypatch.setattr(gpu_planner, "CASES", [gpu_planner.Case("uniform", 1, *job) for job in jobs])
    assert gpu_planner.main(["--device=cpu", "--scale=0.0001", "--cluster=h100-nvlink", f"--out={tmp_path}"]) == 0
    alone, shared = read_csv(tmp_path / "gpu_planner.csv")
    assert float(alone["ms"]) > 0 and float(alone["data sheet's ms"]) > 0
    assert float(shared["planned ms"]) > 5 * float(alone["planned ms"]) > 0  # Only one rank replays a CUDA graph.
