"""Joining, leaving and starting afresh, against a scripted coordinator."""

import ctypes
import os
import signal
import socket
from pathlib import Path

import grpc
import psutil
import pytest

from tests.support.gpus import emulated_gpus
from tests.support.processes import PATIENCE_S, eventually
from tests.worker.process import plans


def test_registration_names_the_process_and_its_shared_memory(coordinator, start):
    def register(*flags, **options):
        start(*flags, **options)
        return coordinator.accept().registration

    plain, named, apart = register(), register("--name", "näme"), register(env={"UCX_TLS": "tcp"})
    assert (plain.name, named.name) == (socket.gethostname(), "näme")
    assert len({0, plain.incarnation, named.incarnation, apart.incarnation}) == 4
    assert plain.memory_domain == named.memory_domain != apart.memory_domain
    assert not any(map(plain.HasField, ["speed", "holding", "catalog"]))


def test_silence_ends_the_lease_and_the_worker_tells_what_it_remembers(coordinator, start):
    worker = start()
    first = coordinator.accept()
    first.send(measure={"threads": 2})
    first.send(catalog={"origin": "o", "changes": 3})
    plans.load([first], 1, plans.alone())
    speed = first.expect("speed")
    assert speed.threads == 2
    assert speed.bytes_per_second > 0
    assert speed.products_per_second > 0

    first.silent = True
    first.heartbeat()
    first.send(lease={"seconds": 0.5})
    assert first.ended.wait(PATIENCE_S)
    again = coordinator.accept().registration
    assert "silent for 0.5 s" in worker.log
    assert again.incarnation == first.registration.incarnation
    assert again.memory_bytes == first.registration.memory_bytes
    assert again.speed == speed
    assert (again.catalog.origin, again.catalog.changes) == ("o", 3)
    assert (again.holding.plan_id, again.holding.rank, len(again.holding.stages)) == (77, 0, 1)


def test_heartbeat_names_the_rank_that_a_step_waits_for(coordinator, start):
    start(), start()
    waiting, idle = calls = [coordinator.accept(), coordinator.accept()]
    plans.load(calls, 4, plans.two_ranks())
    waiting.send(epoch=4, step=plans.STEP)
    stalled = waiting.heartbeat(lambda message: message.heartbeat.stall.seconds > 0.3)
    assert (stalled.epoch, stalled.heartbeat.stall.waiting_for) == (4, [1])
    assert idle.heartbeat(lambda message: not message.heartbeat.HasField("stall")).epoch == 4
    waiting.send(epoch=4, abort={})
    assert not waiting.heartbeat(lambda message: message.epoch == 0).heartbeat.HasField("stall")


@pytest.mark.parametrize("end", ["dismissal", "hang-up", "second signal"])
def test_worker_that_is_told_to_stop_works_on_until(coordinator, start, end):
    worker = start("--drain-timeout", 10 * PATIENCE_S)
    call = coordinator.accept()
    plans.load([call], 1, plans.alone())
    worker.popen.terminate()
    call.expect("leave")
    plans.logits([call], 1)
    if end == "dismissal":
        call.send(dismiss={})
    elif end == "hang-up":
        call.hang_up()
    else:
        worker.popen.send_signal(signal.SIGINT)
    assert worker.wait() == 0


def test_drain_has_a_timeout(coordinator, start):
    worker = start("--drain-timeout", 0.2)
    coordinator.accept()
    worker.popen.terminate()
    assert worker.wait() == 0
    assert "--drain-timeout has passed" in worker.log


def test_worker_may_be_dismissed_unasked(coordinator, start):
    worker = start()
    coordinator.accept().send(dismiss={})
    assert worker.wait() == 0


def test_worker_without_a_coordinator_stops_at_once(coordinator, start):
    coordinator.refusal = grpc.StatusCode.UNAVAILABLE
    worker = start("--drain-timeout", 10 * PATIENCE_S)
    worker.await_log("waiting for the coordinator")
    worker.popen.terminate()
    assert worker.wait() == 0


def test_worker_that_aborts_comes_back_but_not_for_ever(coordinator, start):
    worker = start(prefix=["prlimit", "--core=0"])
    call = coordinator.accept()
    name = psutil.Process(worker.pid).name()
    incarnations = {call.registration.incarnation}
    plans.load([call], 1, plans.alone())
    for _ in range(5):
        worker.popen.send_signal(signal.SIGABRT)
        assert call.ended.wait(PATIENCE_S)
        call = coordinator.accept()
        assert call.registration.pid == worker.pid
        assert not call.registration.HasField("holding")
        incarnations.add(call.registration.incarnation)
    assert len(incarnations) == 6
    process = psutil.Process(worker.pid)
    assert process.name() == name
    # That for probes, and not UCX's from the first life.
    listening = [c.laddr.port for c in process.net_connections() if c.status == "LISTEN"]
    assert listening == [call.contact.port]
    worker.popen.send_signal(signal.SIGABRT)
    assert worker.wait() == -signal.SIGABRT


@pytest.mark.full
def test_stuck_thread_is_reported_and_the_worker_starts_afresh(coordinator, start):
    seize, interrupt, any_thread = 0x4206, 0x4207, 0x40000000
    worker = start()
    call = coordinator.accept()
    plans.load([call], 1, plans.alone())
    # It has started others, which inherit the name.
    thread = min(
        int(task.name)
        for task in Path(f"/proc/{worker.pid}/task").iterdir()
        if (task / "comm").read_text() == "anyshard-rank\n"
    )
    ptrace = ctypes.CDLL(None).ptrace
    if ptrace(seize, thread, None, None) != 0:
        pytest.skip("a thread can be frozen only by ptrace, which is not allowed here")
    assert ptrace(interrupt, thread, None, None) == 0
    os.waitpid(thread, any_thread)
    call.send(epoch=1, step=plans.STEP)
    stalled = call.heartbeat(lambda message: message.heartbeat.stall.seconds > 1)
    assert not stalled.heartbeat.stall.waiting_for
    call.hang_up()
    worker.await_log("this worker is stuck")
    os.waitpid(thread, any_thread)  # The new program starts only once its tracer has reaped it.
    again = coordinator.accept().registration
    assert again.pid == worker.pid
    assert again.incarnation != call.registration.incarnation


def test_ranks_on_gpus_are_named_restarted_and_drained(coordinator, start):
    with emulated_gpus(2):
        worker = start("--name", "box", "--data-ports", "28100-28131")
    calls = {call.registration.name: call for call in (coordinator.accept() for _ in range(2))}
    assert sorted(calls) == ["box/0", "box/1"]
    assert all(28100 <= call.contact.port <= 28131 for call in calls.values())

    os.kill(calls["box/1"].registration.pid, signal.SIGKILL)
    calls["box/1"] = coordinator.accept()
    assert calls["box/1"].registration.name == "box/1"

    # A service manager signals the ranks as well as their parent.
    os.kill(calls["box/0"].registration.pid, signal.SIGTERM)
    worker.popen.terminate()
    for call in calls.values():
        call.expect("leave")
    calls["box/1"].send(dismiss={})
    eventually(lambda: len(psutil.Process(worker.pid).children()) == 1, "a rank to exit")
    calls["box/0"].heartbeat()
    calls["box/0"].send(dismiss={})
    assert worker.wait() == 0


def test_ranks_on_gpus_are_not_restarted_after_a_refusal(coordinator, start):
    coordinator.refusal = grpc.StatusCode.UNAUTHENTICATED
    with emulated_gpus(2):
        worker = start()
    assert worker.wait() == 1
    assert "starting another" not in worker.log
