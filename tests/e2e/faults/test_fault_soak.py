import random

import pytest

from tests.e2e.faults.dealer import SCENARIOS, WORKER_FAULTS, deals
from tools.bench.fault_soak import Usage, check_effects, check_flat, soak


@pytest.mark.parametrize("faults", [6, pytest.param(200, marks=pytest.mark.full)])
def test_random_faults_fail_and_change_no_request(tmp_path, faults):
    recovery = soak(tmp_path, faults, seed=0)
    assert recovery["workers_lost"] > 0
    assert recovery["replayed_tokens"] > 0


def test_long_soak_deals_every_variant_and_overlaps_every_scenario():
    dealt = list(deals(random.Random(0), 200))
    wanted = {(kind, variant) for kind, variants in SCENARIOS.items() for variant in variants}
    assert {deal[:2] for deal in dealt} == wanted | {(kind, "") for kind in WORKER_FAULTS}
    assert {deal.kind for deal in dealt if deal.meanwhile} == SCENARIOS.keys()


def test_soak_notices_a_scenario_that_never_took_effect():
    check_effects(dict.fromkeys(SCENARIOS, 1))
    with pytest.raises(SystemExit, match="never took effect: Shrink, Overwrite"):
        check_effects({"Kill": 9, "Flap": 1, "Update": 2, "Shrink": 0})


def test_soak_notices_a_leak_of_one_descriptor_a_fault():
    check_flat("worker", [Usage(30, 20 + fault % 5, 10) for fault in range(200)])
    with pytest.raises(SystemExit, match="descriptors grew"):
        check_flat("worker", [Usage(30, 20 + fault, 10) for fault in range(200)])
