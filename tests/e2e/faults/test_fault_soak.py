import pytest

from tools.bench.fault_soak import Usage, check_flat, soak


@pytest.mark.parametrize("faults", [6, pytest.param(200, marks=pytest.mark.full)])
def test_random_faults_fail_and_change_no_request(tmp_path, faults):
    recovery = soak(tmp_path, faults, seed=0)
    assert recovery["workers_lost"] > 0
    assert recovery["replayed_tokens"] > 0


def test_soak_notices_a_leak_of_one_descriptor_a_fault():
    check_flat("worker", [Usage(30, 20 + fault % 5, 10) for fault in range(200)])
    with pytest.raises(SystemExit, match="descriptors grew"):
        check_flat("worker", [Usage(30, 20 + fault, 10) for fault in range(200)])
