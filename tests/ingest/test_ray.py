import gzip
import time
from functools import partial
from pathlib import Path

import pytest

from streamds.errors import StreamdsError
from streamds.ingest import runners
from tests.ingest.converting import files_of, jsonl, numbered, run


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    # Even with usage reporting off, Ray asks metadata services which cloud it is in, unless this file tells it.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("HOME", str(home))
        monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
        ray = pytest.importorskip("ray")
        assert ray.util.get_node_ip_address() == "127.0.0.1"
        ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=100 << 20)
        yield ray
        ray.shutdown()


def test_a_cluster_writes_the_same_bytes_and_gives_the_same_errors(cluster, raw, tmp_path):
    source = jsonl(raw / "a.jsonl", numbered(0, 3000))
    (raw / "b.jsonl.gz").write_bytes(gzip.compress(source.read_bytes()))
    run(raw, tmp_path / "local", shard_size=500)
    run(raw, tmp_path / "ray", shard_size=500, engine="ray")
    assert files_of(tmp_path / "ray") == files_of(tmp_path / "local")
    jsonl(source, [*numbered(0, 2999), "{"])
    with pytest.raises(StreamdsError, match=r"a\.jsonl, line 3000"):
        run(raw, tmp_path / "bad", shard_size=500, engine="ray")
    assert not (tmp_path / "bad").exists() and cluster.is_initialized()


def test_closing_cancels_only_the_tasks_that_go_on_for_long(cluster, monkeypatch):
    cancelled, cancel = [], cluster.cancel
    monkeypatch.setattr(cluster, "cancel", lambda task, **options: cancelled.append(task) or cancel(task, **options))
    runner = runners.RayRunner(None)
    next(runner.run(partial(time.sleep, seconds) for seconds in (0, 0.5, 600)))
    runner.close()
    assert len(cancelled) == 1
    with pytest.raises(cluster.exceptions.RayError):
        cluster.get(cancelled[0], timeout=60)
