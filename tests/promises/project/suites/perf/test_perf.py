from enginegate.speed import Workload


def test_speed(speed):
    assert callable(speed.against) and callable(speed.trtllm_bench)
    speed.against_stored(workload=Workload(prompt_tokens=4, output_tokens=4), tolerance=0.05, seconds=3).require()
