"""A lost rank is an error within the deadline, and idling is not."""

import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from engine.ranks.peers import RankLost, Reception, join
from test_support.ranks import LOOPBACK

DEADLINE = 2.0
SELF = {"method": "self", "adaptive": False}

links = pytest.mark.parametrize("apart", [False, True], ids=["shared memory", "gloo"])


@links
@pytest.mark.timeout(120)
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_lost_rank_ends_the_replica_even_when_a_draft_meets_it_first(ranked, apart, fate):
    rig = ranked(3, apart)
    replica = rig.replica(SELF, step_timeout=DEADLINE)
    engine = replica.engine
    engine.scheduler.add([rig.request(max_tokens=400, ignore_eos=True)])
    engine.step()
    os.kill(replica.followers[1].pid, fate)
    with pytest.raises(RankLost):
        engine.step()


@pytest.mark.parametrize(("fate", "said"), [(signal.SIGKILL, "has gone"), (signal.SIGSTOP, "did not answer")])
def test_a_roll_call_names_the_rank_that_was_lost_while_idle(ranked, fate, said):
    replica = ranked(3).replica(SELF, step_timeout=DEADLINE)
    replica.peers.call_roll()
    os.kill(replica.followers[1].pid, fate)
    with pytest.raises(RankLost, match=f"Rank 2 {said}"):
        replica.peers.call_roll()


@links
def test_ranks_idle_for_longer_than_the_deadline_and_end_when_rank_0_goes(ranked, apart):
    rig = ranked(2, apart)
    replica = rig.replica(SELF, step_timeout=DEADLINE, enable_prefix_caching=False)
    before = replica.answer(rig.request())
    time.sleep(1.5 * DEADLINE)
    assert replica.answer(rig.request()) == before
    replica.peers.close()
    replica.followers[0].join(60)
    assert replica.followers[0].exitcode == 0


def test_gloo_listens_only_on_each_ranks_own_address(ranked):
    def listening(process):
        return {each.laddr for each in process.net_connections() if each.status == psutil.CONN_LISTEN}

    before = listening(psutil.Process())
    replica = ranked(2, apart=True).replica(SELF)
    assert {ip for ip, _ in listening(psutil.Process()) - before} == {LOOPBACK}
    assert {ip for ip, _ in listening(psutil.Process(replica.followers[0].pid))} <= {"127.0.0.2"}


def test_a_caller_without_the_secret_is_no_rank_and_keeps_none_out():
    reception = Reception(LOOPBACK, 2, 60)
    invitation = reception.invitation
    with ThreadPoolExecutor(2) as pool:
        admitted = pool.submit(reception.admit)
        socket.create_connection((invitation.host, invitation.port)).close()
        with pytest.raises(RankLost, match="cannot reach rank 0"):
            join(invitation._replace(secret=b"guess"), 1, LOOPBACK)
        heard = pool.submit(join(invitation, 1, LOOPBACK).exchange, "one")
        assert admitted.result().exchange("zero") == heard.result() == ["zero", "one"]
