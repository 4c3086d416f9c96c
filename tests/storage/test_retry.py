import logging
import random
import time

import pytest

from streamds.errors import StreamdsError
from streamds.storage import AlreadyExists, Damaged, Denied, Missing, Retry, Store, retry
from tests.servers.processes import free_port
from tests.servers.proxy import FAULTS, Rule
from tests.storage.blocks import CONTENTS, QUICK, block, expected, read, stocked


@pytest.mark.parametrize("fault", [*FAULTS, "403"])
def test_one_fault_changes_nothing(remote, fault):
    store = stocked(remote, QUICK)
    remote.proxy.set(rules=[Rule(fault)])
    assert read(store, [5, 6]) == expected([5, 6])
    assert remote.proxy.log()[0].fault == fault
    if fault in ("stall", "trickle"):
        assert store.stats["races"] >= 1
    elif fault not in ("whole", "reset", "403"):  # These can be dealt with inside one attempt.
        assert store.stats["retries"] >= 1


def test_faults_are_ridden_out_through_fsspec_too(web, s3):
    for remote, options in ((web, {"client_kwargs": {}}), (s3, s3.options | {"requester_pays": True})):
        store = stocked(remote._replace(options=options), QUICK)
        for fault in FAULTS:
            remote.proxy.set(rules=[Rule(fault)])
            assert read(store, [5]) == expected([5]), fault


@pytest.mark.parametrize("fault", ["404", "503", "flip", "short", "cut"])
def test_whole_files_are_fetched_again(remote, fault):
    store = stocked(remote)
    remote.proxy.set(rules=[Rule(fault, times=2)])
    assert store.read("shard", limit=1 << 30, check=CONTENTS.__eq__) == CONTENTS


def test_an_overloaded_server_is_not_taken_for_an_empty_one(web, s3):
    for remote in (web, web._replace(options={"client_kwargs": {}}), s3):
        store = stocked(remote)
        remote.proxy.set(rules=[Rule("503", times=5)])
        assert store.exists("shard")
    s3.proxy.set(rules=[Rule("404"), Rule("503", times=3)])
    assert [entry.name for entry in store.list()] == ["shard"]


@pytest.mark.parametrize(
    ("fault", "error", "cause"),
    [
        ("403", Denied, "HTTP 403"),
        ("404", Missing, "HTTP 404"),
        ("flip", Damaged, "fail their check"),
        ("short", Damaged, "ends before byte"),
        ("503", StreamdsError, "HTTP 503.*Gave up after 0.5 s"),
        ("stall", StreamdsError, "no answer.*Gave up after 0.5 s"),
    ],
)
def test_a_lasting_fault_names_the_file_and_the_cause(remote, fault, error, cause):
    store = stocked(remote, Retry(deadline=0.5 if error is StreamdsError else 600, backoff=0.001))
    remote.proxy.set(rules=[Rule(fault, times=None)])
    with pytest.raises(error, match=f"{remote.url}/shard.*{cause}"):
        read(store, [1])
    assert len(remote.proxy.log()) <= 21  # Pauses grow, and no library's retries multiply ours.


def test_an_absent_file_is_believed_soon(remote):
    store = stocked(remote)
    with pytest.raises(Missing):
        store.read("gone", limit=1, confirm=False)
    assert len(remote.proxy.log()) == 1
    with pytest.raises(Missing):
        store.read("gone", limit=1)
    assert len(remote.proxy.log()) == 4


def test_a_wrong_address_fails_without_waiting_for_the_default_deadline(monkeypatch):
    monkeypatch.setattr(retry, "_LONGEST_PAUSE", 0.001)
    with pytest.raises(StreamdsError, match=r"/data/file: .*refused\.$"):
        Store(f"http://127.0.0.1:{free_port()}/data").read("file", limit=1)


def test_an_outage_that_ends_before_the_data_is_needed_is_no_error(web):
    store = stocked(web, Retry(deadline=1.0, backoff=0.001))
    web.proxy.set(rules=[Rule("503", times=None)])
    views = store.read_ranges([block(3)])
    time.sleep(1.1)
    assert len(web.proxy.log()) > 0
    web.proxy.set()
    assert list(views) == expected([3])


def test_a_long_wait_is_announced(web, caplog, monkeypatch):
    monkeypatch.setattr(retry, "_NOTICE_AFTER", 0.1)
    store = stocked(web, Retry(deadline=0.5, stall=0.05))
    web.proxy.set(rules=[Rule("503", times=None)])
    with caplog.at_level(logging.WARNING), pytest.raises(StreamdsError):
        read(store, [0])
    assert f"Still trying to read {web.url}/shard (HTTP 503" in caplog.text


def test_jitter_leaves_the_users_random_state_alone(web):
    store, state = stocked(web), random.getstate()
    web.proxy.set(rules=[Rule("500", times=2)])
    assert read(store, [0]) == expected([0])
    assert random.getstate() == state


def test_a_server_without_ranges_works_and_is_pointed_out(web, caplog):
    store = stocked(web)
    web.proxy.set(rules=[Rule("whole", times=None)])
    assert read(store, range(0, 40, 4)) == expected(range(0, 40, 4))
    assert caplog.text.count("ignores byte ranges") == 1


@pytest.mark.parametrize("fault", ["429", "500", "503", "reset", "lost", "stall"])
def test_an_exclusive_write_knows_its_own_earlier_attempt(s3, fault):
    store = Store(s3.url, storage_options=s3.options, retry=Retry(deadline=10, stall=0.05, backoff=0.001))
    s3.proxy.set(rules=[Rule(fault, "^PUT"), Rule("reset", "^HEAD", times=3)])
    store.write("version", b"mine", exclusive=True)
    s3.proxy.set(rules=[Rule(fault, "^PUT")])
    with pytest.raises(AlreadyExists):
        store.write("version", b"mine", exclusive=True)  # Another writer may well have the same bytes.
    assert store.read("version", limit=10) == b"mine"


def test_s3_falls_back_on_signed_headers_where_signed_urls_are_refused(s3):
    store = stocked(s3)
    s3.proxy.set(rules=[Rule("403", r"^GET \S*X-Amz-Signature", times=None)])
    for number in range(8):
        assert read(store, [number]) == expected([number])
    assert [each.fault for each in s3.proxy.log()] == ["403", None] * 3 + [None] * 5
