"""Jobs on bare torch.distributed. As a script, it is the training job that torchrun runs."""

import json
import logging.handlers
import os
import runpy
import sys
import time
from itertools import islice
from pathlib import Path

import torch
import torch._dynamo  # An optimizer would import it in each job.
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader

import streamds as sds
from streamds.loader import progress_of
from tests.integrations.jobs import tiny
from tests.numbered import ids, loader, plain

FILTERS = {"all": None, "one share empty": lambda row: row["id"] < 40, "nothing": lambda row: False}


def refusal(action):
    try:
        action()
    except sds.StreamdsError as error:
        return str(error)
    return None


def in_step(batches):
    """The batches, with a collective after each that would pair up wrongly if ranks took unequal steps."""
    for step, batch in enumerate(batches):
        total = torch.tensor([step])
        dist.all_reduce(total)
        assert total.item() == step * dist.get_world_size()
        yield batch
    total = torch.tensor([-1])
    dist.all_reduce(total)
    assert total.item() == -dist.get_world_size()


def uneven_ends(url):
    dist.init_process_group("gloo")
    ds, results = sds.open(url), {}
    streams = {name: ds.filter(keep) if keep else ds for name, keep in FILTERS.items()}
    streams["packed"] = ds.filter(lambda row: row["id"] < 70).tokenize("bytes").pack(32)
    for name, stream in streams.items():
        for uneven in ("pad", "drop"):
            for lanes in (None, 3 * dist.get_world_size()):
                running = loader(stream.batch(4), uneven=uneven, lanes=lanes)
                epochs = [[(plain(b), b.filler) for b in in_step(running)] for _ in range(2)]
                results[name, uneven, lanes] = epochs, running.stats["dropped_batches"]
    return results


def pipeline(url):
    """Ranks 0 and 1 are one stage of a pipeline, and 2 and 3 the other."""
    dist.init_process_group("gloo")
    stage, groups = dist.get_rank() // 2, [dist.new_group([0, 1]), dist.new_group([2, 3])]
    stream = sds.open(url).shuffle().filter(lambda row: row["id"] < 70).batch(4)

    def run():
        running = loader(stream, group=groups[stage])
        batches = [(plain(batch), batch.filler, running.state_dict(gather=True)) for batch in running]
        return batches, ids(sds.open(url).batch(4).to_torch(group=groups[stage]))

    results = {"all": run(), "last stage": run() if stage else None}
    results["foreign"] = refusal(lambda: loader(stream, group=groups[1 - stage]))
    ungrouped = loader(stream, rank=dist.get_rank() % 2, world_size=2)
    results["no group"] = [(plain(batch), batch.filler) for batch in ungrouped]
    dist.barrier()
    return results


def gather(steps):
    dist.init_process_group("gloo")
    running = loader(tiny.stream("packed"))
    batches = iter(running)
    for _ in range(steps):
        next(batches)
    state, own = running.state_dict(gather=True), running.state_dict()
    return state, own, [plain(batch) for batch in batches if not batch.filler]


def distributed_checkpoint(folder, saves):
    """Two steps and a checkpoint, or the rest of the epoch from it. Also the notices, and the tokens in ``stats``."""
    import torch.distributed.checkpoint as dcp

    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    notices = logging.handlers.BufferingHandler(100)
    logging.getLogger("streamds").addHandler(notices)
    running = loader(tiny.stream("packed"))
    everything = {"model": tiny.model(), "loader": running}
    if saves:
        batches = list(islice(running, 2))
        dcp.save(everything, checkpoint_id=folder)
    else:
        dcp.load(everything, checkpoint_id=folder)
        batches = list(running)
    messages = [record.getMessage() for record in notices.buffer]
    return [None if batch.filler else plain(batch) for batch in batches], messages, running.stats["tokens"]


def mesh(url):
    """Ranks 0 and 1 share one model's tensors, and 2 and 3 another's."""
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    sharded = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp_replicate", "dp_shard"))
    stream = sds.open(url).filter(lambda row: row["id"] < 70).batch(4)
    results = {
        "dp": ids(loader(stream, group=grid["dp"])),
        "to_torch": ids(sds.open(url).batch(4).to_torch(group=grid["dp"])),
        "sharded": ids(loader(stream, group=sharded)),
        "whole": refusal(lambda: loader(stream, group=grid)),
    }
    dist.barrier()
    return results


def gather_known_counts(url):
    """The totals in a gathered state, and in that of a rank which gathers alone."""
    dist.init_process_group("gloo")
    running = loader(sds.open(url).tokenize("bytes").batch(4))
    list(islice(running, 3))
    dist.barrier()
    together = running.state_dict(gather=True)
    progress_of(running)._patience = 0.1
    alone = None if dist.get_rank() else running.state_dict(gather=True)
    dist.barrier()
    return running.stats["tokens"], together, alone


def bad_rows():
    """Rank 0 loses whole batches, and rank 1 nothing."""
    dist.init_process_group("gloo")
    stream = tiny.rows(40).filter(lambda row: 1 / (row["id"] // 8)).batch(2)
    running = loader(stream, skip_errors=8)
    return ids(in_step(running)), running.stats["bad_rows"]


def last_words(gathers):
    """Rank 0, which serves the store, has nothing more to do while rank 1 is still listening."""
    dist.init_process_group("gloo")
    running = loader(tiny.rows(40).filter(lambda row: row["id"] < 30).batch(2))
    count = 0
    for _ in running:
        count += 1
        time.sleep(0.02 * dist.get_rank())
    if gathers:
        time.sleep(0.3 * (1 - dist.get_rank()))
        running.state_dict(gather=True)
    return count


def disagree():
    dist.init_process_group("gloo")
    rank, stream = dist.get_rank(), tiny.rows(40).filter(lambda row: row["id"] < 30)
    results = {}
    if rank == 0:
        results["alone"] = refusal(lambda: loader(stream.batch(4), timeout=0.3).state_dict(gather=True))
    running = loader(stream.batch(5))
    running.skip(1 + rank)
    results["steps"] = refusal(lambda: running.state_dict(gather=True))
    results["to_torch"] = refusal(lambda: list(DataLoader(stream.to_torch(), num_workers=1)))
    dist.barrier()
    return results


def mistakes():
    dist.init_process_group("gloo")
    rank, ds, results = dist.get_rank(), tiny.rows(40), {}
    streams = {"seed": ds.shuffle(seed=rank), "slice": ds[rank::2], "data": tiny.rows(40, rank)}
    for name, stream in streams.items():
        results[name] = refusal(lambda: list(loader(stream.batch(4))))  # noqa: B023
    results["endless"] = refusal(lambda: list(islice(loader(streams["seed"].repeat()), 5)))
    results["to_torch"] = refusal(streams["slice"].to_torch)
    results["no loader"] = refusal(lambda: list(ds.batch(4)))
    list(loader(ds.batch(4)))
    if rank == 0:
        results["alone"] = [refusal(lambda: list(loader(ds.batch(size), timeout=0.2))) for size in (4, 40)]  # noqa: B023
    dist.barrier()
    left = loader(ds.batch(2), timeout=0.2 if rank == 0 else None)
    list(islice(left, 1 if rank else 3))
    if rank:
        running = iter(left)
        next(running), next(running)
    dist.barrier()
    results["left alone"] = refusal(lambda: list(islice(running if rank else left, 2)))
    dist.barrier()
    return results


def peeks():
    """Rank 1 does nothing while rank 0 looks, and has the lane that holds most rows."""
    dist.init_process_group("gloo")
    stream, results = tiny.rows(40).filter(lambda row: row["id"] > 17).batch(2), []
    counted = tiny.rows(10).batch(1)
    for uneven in ("pad", "drop"):
        running = loader(stream, uneven=uneven, timeout=None if dist.get_rank() else 2)
        if dist.get_rank() == 0:
            for source in (stream, running, loader(stream, uneven=uneven, timeout=0.2)):
                assert next(iter(source))["id"].tolist() == [18, 19]
            assert len(list(islice(loader(counted), 3))) == 3
        dist.barrier()
        results.append(ids(in_step(running)))
        assert running.epoch == 1 and len(list(in_step(loader(counted)))) == 5
    return results


def saved_by_one_rank(steps):
    dist.init_process_group("gloo")
    running = loader(tiny.stream("endless"))
    list(islice(in_step(running), steps))
    return running.state_dict()


def steered(batches_a_step, **options):
    """The stream, the state right after its weights have come back to what they were, and the later batches' ids."""
    tasks = {"a": tiny.rows(40), "b": tiny.rows(40, 200)}
    stream = sds.mix({name: task.filter(bool) for name, task in tasks.items()}, weights=[1, 1]).batch(2)
    running = loader(stream, **options)
    batches = iter(running)
    for steps, weights in [(2, [1, 2]), (2, [1, 0]), (6, [1, 2])]:
        list(islice(batches, steps * batches_a_step))
        running.set_weights(weights)
    return stream, running.state_dict(), [ids([batch]) for batch in batches]


def weights_that_return():
    dist.init_process_group("gloo")
    return steered(1, timeout=20)[1:]


def peek_before_loading():
    dist.init_process_group("gloo")
    stream = tiny.rows(40).filter(lambda row: row["id"] < 35).batch(2)
    saved, running = loader(stream, world_size=1, lanes=4), loader(stream, timeout=20)
    saved.skip(4)
    if dist.get_rank() == 0:
        left_open = iter(running)
        next(left_open)
    dist.barrier()
    running.load_state_dict(saved.state_dict())
    return ids(in_step(running)), ids(saved)


def before_init(url):
    ds = sds.open(url)
    results = {"counted": ids(loader(ds.batch(4)))}
    filtered = loader(ds.filter(lambda row: row["id"] < 70).batch(4))
    results["too early"] = refusal(lambda: filtered.state_dict(gather=True))
    dist.init_process_group("gloo")
    return results | {"filtered": ids(in_step(filtered))}


def no_variables(url):
    """Built before the process knows that it is in a job, as under ``torch.multiprocessing.spawn``."""
    rank, ranks = int(os.environ.pop("RANK")), int(os.environ.pop("WORLD_SIZE"))
    stream = sds.open(url).batch(4)
    early, dataset = loader(stream), stream.to_torch()
    dist.init_process_group("gloo", rank=rank, world_size=ranks)
    method = "spawn" if rank else "fork"
    stock = DataLoader(dataset, batch_size=None, num_workers=1, multiprocessing_context=method)
    return ids(in_step(early)), ids(in_step(stock))


def example(options):
    sys.argv[1:] = options
    runpy.run_path("docs/examples/torchrun_training.py", run_name="__main__")


def train(folder, run, kill_at=None, checkpoint=None):
    """Three epochs, with a checkpoint every third step."""
    model, batches, step = tiny.model(), sds.Loader(tiny.stream("packed"), num_workers=1), 0
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    if checkpoint is not None:
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        batches.load_state_dict(saved["loader"])
        step = saved["step"]
    if "RANK" in os.environ:
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store, rank, ranks = next(dist.rendezvous("env://"))
        dist.init_process_group("gloo", store=dist.PrefixStore(attempt, store), rank=rank, world_size=ranks)
        model = torch.nn.parallel.DistributedDataParallel(model)
    while batches.epoch < 3:
        for batch in batches:
            tiny.record(folder, run, batch, kill_at)
            tiny.loss(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
            if (step := step + 1) % 3 == 0:
                saved = {"loader": batches.state_dict(gather=True), "step": step, "optimizer": optimizer.state_dict()}
                if tiny.rank() == 0:
                    torch.save(
                        saved | {"model": getattr(model, "module", model).state_dict()}, Path(folder, f"{run}.pt")
                    )
    return tiny.weights(model)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        train(folder, "killed", kill_at=int(sys.argv[2]))
    else:
        weights = train(folder, "resumed", checkpoint=folder / "killed.pt")
        (folder / f"weights{tiny.rank()}.json").write_text(json.dumps(weights))
        dist.destroy_process_group()
