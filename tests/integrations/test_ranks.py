"""Loaders in real jobs of several processes."""

import json
import os
import subprocess
import sys
from itertools import islice

import psutil
import pytest
import torch
from torch.distributed import HashStore

from streamds.concurrency import job
from tests.integrations.jobs import tiny
from tests.integrations.jobs.ranks import steered
from tests.integrations.launcher import ENVIRONMENT, ROOT, free_port
from tests.numbered import ids, loader, numbered, plain, resumed


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    numbered(folder, [3, 50, 50])
    return folder


def real_ids(batches):
    return [id for batch, is_filler, *_ in batches if not is_filler for id in batch["id"]]


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_take_equal_steps_however_their_shares_end(launch, url, ranks):
    results = launch("ranks.uneven_ends", ranks, url=url)
    for name, uneven, lanes in results[0]:
        for epoch in range(2):
            padded, given = ([r[name, how, lanes][0][epoch] for r in results] for how in ("pad", uneven))
            assert len({len(batches) for batches in given}) == 1
            real = [batch for batches in given for batch in batches if not batch[1]]
            if uneven == "drop":
                whole = 26 if name == "all" else sum(not is_filler for batches in padded for _, is_filler in batches)
                assert real == [batch for batches in padded for batch in batches[: len(given[0])]]
                assert sum(r[name, uneven, lanes][1] for r in results) == 2 * (whole - len(real))
            elif name == "packed":
                tokens = sum(sum(map(sum, batch["attention_mask"])) for batch, _ in real)
                assert tokens == sum(2 + n * 7 % 40 for n in range(70))
            else:
                assert sorted(real_ids(real)) == list(range({"all": 103, "one share empty": 40, "nothing": 0}[name]))


def test_stages_of_a_pipeline_get_equal_batches_and_wait_only_for_their_own_group(launch, url):
    results = launch("ranks.pipeline", 4, url=url)
    runs = [result["all"] for result in results]
    assert runs[:2] == runs[2:] == [result["last stage"] for result in results[2:]]
    assert sorted(real_ids(runs[0][0] + runs[1][0])) == list(range(70))
    assert sorted(runs[0][1] + runs[1][1]) == list(range(103))
    assert all("no member of the group" in result["foreign"] for result in results)
    assert all(result["no group"] == [step[:2] for step in result["all"][0]] for result in results)


def test_a_gathered_state_resumes_anywhere_without_replay(launch, caplog):
    (state, own, rest), (other_state, _, other_rest) = launch("ranks.gather", 2, steps=2)
    assert state == other_state
    assert (list(state["cursors"]), list(own["cursors"])) == (["0", "1"], ["0"])
    alone = [plain(batch) for batch in resumed(tiny.stream("packed"), state)]
    assert alone == [plain(batch) for batch in loader(tiny.stream("packed"), lanes=2)][4:]
    assert sorted(map(str, alone)) == sorted(map(str, rest + other_rest))
    assert "made again" not in caplog.text


def test_a_distributed_checkpoint_resumes_on_any_number_of_ranks_without_replay(launch, tmp_path):
    whole = loader(tiny.stream("packed"), lanes=2)
    reference = sorted(str(plain(batch)) for batch in whole)
    first = launch("ranks.distributed_checkpoint", 2, folder=tmp_path, saves=True)
    for ranks in (1, 3):
        rest = launch("ranks.distributed_checkpoint", ranks, folder=tmp_path, saves=False)
        assert sorted(str(batch) for batches, _, _ in first + rest for batch in batches if batch) == reference
        assert not any("made again" in message for _, messages, _ in rest for message in messages)
        assert sum(tokens for _, _, tokens in rest) == whole.stats["tokens"]


def test_a_device_mesh_serves_as_the_group(launch, url):
    results = launch("ranks.mesh", 4, url=url)
    for name, count in (("dp", 70), ("to_torch", 103)):
        assert (results[0][name], results[2][name]) == (results[1][name], results[3][name])
        assert sorted(results[0][name] + results[2][name]) == list(range(count))
    assert sorted(id for result in results for id in result["sharded"]) == list(range(70))
    assert 'mesh["dp"]' in results[0]["whole"]


def test_gathering_adds_up_totals_but_does_not_insist_where_one_ranks_state_is_enough(launch, url):
    (tokens, together, alone), (other_tokens, _, _) = launch("ranks.gather_known_counts", 2, url=url)
    assert together["totals"] == {"": [24, tokens + other_tokens]}
    assert (alone["cursors"], alone["totals"]) == (together["cursors"], {"": [12, tokens]})


def test_ranks_stay_in_step_past_bad_rows(launch):
    (first, skipped), (second, _) = launch("ranks.bad_rows", 2)
    assert (first + second, skipped) == (list(range(8, 40)), 8)


@pytest.mark.parametrize("gathers", [False, True])
def test_the_rank_that_serves_the_store_lets_the_others_finish(launch, gathers):
    assert launch("ranks.last_words", 2, gathers=gathers) == [10, 10]


def test_ranks_that_cannot_agree_fail_in_time(launch):
    results = launch("ranks.disagree", 2)
    assert "waited 0.3 s for every rank to call state_dict(gather=True)" in results[0]["alone"]
    for result in results:
        assert "different steps" in result["steps"]
        assert "equal numbers of steps" in result["to_torch"]


def test_ranks_that_would_lose_or_repeat_rows_are_refused(launch):
    first, second = launch("ranks.mistakes", 2)
    for name, words in {"seed": "shuffle has seed=", "slice": "open has rows=", "data": "different data"}.items():
        assert words in first[name] and words in second[name]
    for name in ("endless", "to_torch"):  # Neither waits, so it is the later rank that finds out.
        assert "built different streams" in (first[name] or second[name])
    assert "sds.Loader(stream)" in first["no loader"]
    assert all("world_size=1" in error for error in first["alone"])
    assert "in the same epoch" in first["left alone"] and second["left alone"] is None


def test_one_rank_may_peek(launch):
    (padded, dropped), (other_padded, other_dropped) = launch("ranks.peeks", 2)
    assert (padded + other_padded, dropped + other_dropped) == (list(range(18, 40)), [18, 19, 20, 21])


def test_a_peek_may_come_before_a_state_of_other_lanes(launch):
    (first, expected), (second, _) = launch("ranks.peek_before_loading", 2)
    assert sorted(first + second) == sorted(expected)


def test_ranks_forget_what_they_knew_when_earlier_weights_come_back(launch):
    (state, first), (_, second) = launch("ranks.weights_that_return", 2)
    stream, _, expected = steered(2, lanes=2)
    steps = list(zip(first, second, strict=True))
    assert all(map(any, steps)), "no step should be all filler"
    assert [batch for step in steps for batch in step if batch] == expected
    assert [ids([batch]) for batch in resumed(stream, state)] == expected


def test_one_ranks_state_has_recent_places_of_all_lanes(launch, caplog):
    state, _ = launch("ranks.saved_by_one_rank", 2, steps=140)
    assert (state["cursors"]["0"][0], state["earlier"]["1"][0]) == (140, 128)
    going_on = resumed(tiny.stream("endless"), state)
    assert going_on.state_dict()["cursors"]["1"][0] == 140
    whole = islice(loader(tiny.stream("endless"), lanes=2), 280, 290)
    assert list(map(plain, islice(going_on, 10))) == list(map(plain, whole))
    assert "made again" not in caplog.text


def test_the_ranks_of_a_restarted_job_agree_on_a_new_prefix(monkeypatch):
    store = HashStore()

    def prefix(rank, process):
        monkeypatch.setattr(job, "_PROCESS", process)
        return job.job_prefix(store, rank, 3)

    old = prefix(0, "a")
    assert prefix(1, "b") == prefix(0, "a") == old
    prefix(2, "new c")  # This rank had not used the store, so it cannot tell yet.
    assert prefix(1, "new b") == prefix(0, "new a") == prefix(2, "new c") != old


def test_the_torchrun_example_is_killed_and_ends_with_the_same_weights(launch, url, tmp_path, capsys):
    options = [str(url), "--epochs=20", "--save-every=15"]
    launch("ranks.example", 2, options=[*options, f"--folder={tmp_path / 'whole'}"])

    options += [f"--folder={tmp_path / 'killed'}"]
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--local-addr=127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address]
    variables = os.environ | ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": ""}
    command = [*torchrun, "docs/examples/torchrun_training.py", *options]
    with psutil.Popen(command, cwd=ROOT, env=variables, stdout=subprocess.PIPE, text=True) as killed:
        assert "saved step 30\n" in killed.stdout
        for process in [*killed.children(), killed]:
            process.kill()
    assert torch.load(tmp_path / "killed" / "checkpoint.pt")["loader"]["epoch"] < 20
    launch("ranks.example", 2, options=options)
    assert "resumed at step" in capsys.readouterr().out
    whole, ours = (torch.load(tmp_path / run / "checkpoint.pt") for run in ("whole", "killed"))
    assert ours["step"] == whole["step"]
    torch.testing.assert_close(ours["model"], whole["model"], rtol=0, atol=0)


def test_torchruns_variables_serve_before_init(launch, url):
    first, second = launch("ranks.before_init", 2, url=url)
    assert first["counted"] + second["counted"] == list(range(103))
    assert first["filtered"] + second["filtered"] == list(range(70))
    assert "init_process_group" in first["too early"]


def test_what_was_built_before_the_job_finds_its_rank_also_in_spawned_workers(launch, url):
    for first, second in zip(*launch("ranks.no_variables", 2, url=url), strict=True):
        assert (first, second) == (list(range(52)), list(range(52, 103)))


def test_a_torchrun_job_that_is_killed_ends_with_the_same_weights(launch, tmp_path):
    weights = launch("ranks.train", 2, folder=tmp_path, run="whole")
    whole = tiny.recorded(tmp_path, "whole")
    saved = 3 * (tiny.first_epoch("packed") // 3 + 1)  # The first checkpoint of the second epoch.
    assert any(None in step for step in whole), "some step should have filler"

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--local-addr=127.0.0.1"]
    script = ["-m", "tests.integrations.jobs.ranks", str(tmp_path), str(saved + 2)]
    subprocess.run([*torchrun, *address, *script], cwd=ROOT, env=os.environ | ENVIRONMENT, check=True, timeout=240)
    assert tiny.recorded(tmp_path, "killed") == whole[: saved + 2]
    assert tiny.recorded(tmp_path, "resumed") == whole[saved:]
    assert [json.loads((tmp_path / f"weights{rank}.json").read_text()) for rank in range(2)] == weights

    launch("ranks.train", 1, folder=tmp_path, run="alone", checkpoint=tmp_path / "killed.pt")
    assert [batch for (batch,) in tiny.recorded(tmp_path, "alone")] == [b for step in whole[saved:] for b in step if b]
