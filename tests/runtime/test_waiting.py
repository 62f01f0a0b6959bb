import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import torchkiln
from torchkiln.runtime.devices.scheduler_policy import without_preempting

pytestmark = pytest.mark.skipif(not hasattr(os, "SCHED_BATCH"), reason="only Linux has the policy")
THREADED = np.ones((8, 16), int), np.ones((8, 16), np.float32)


def test_only_a_threaded_call_changes_the_policy_and_only_meanwhile(
    module, encoder_path, monkeypatch
):
    policies = []
    monkeypatch.setattr(os, "sched_setscheduler", lambda _, policy, __: policies.append(policy))
    torchkiln.load(encoder_path, threads=1)(*THREADED)
    assert policies == []
    module(*THREADED)
    assert policies == [os.SCHED_BATCH, os.SCHED_OTHER]


def test_the_policy_and_niceness_come_back_after_a_failure():
    def fail():
        raise ValueError(os.sched_getscheduler(0))

    def in_thread():
        niceness = os.nice(1)
        with pytest.raises(ValueError, match=str(os.SCHED_BATCH)):
            without_preempting(fail)
        assert (os.sched_getscheduler(0), os.nice(0)) == (os.SCHED_OTHER, niceness)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(in_thread).result()


def test_a_policy_that_the_user_chose_stays(module):
    def in_thread():
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        module(*THREADED)
        return os.sched_getscheduler(0)

    module(*THREADED)  # Workers would inherit the policy of the thread that starts them.
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(in_thread).result() == os.SCHED_BATCH


@pytest.mark.parametrize("name", ["sched_getscheduler", "sched_setscheduler"])
def test_a_sandbox_that_forbids_it_changes_no_result(module, monkeypatch, name):
    def forbidden(*_):
        raise PermissionError

    expected = module(*THREADED)
    monkeypatch.setattr(os, name, forbidden)
    assert np.array_equal(module(*THREADED), expected)
