"""Running a recipe for one rank: what lies behind ``Loader``, ``to_torch`` and ``to_tf``."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from streamds.errors import StreamdsError, notice
from streamds.loading.changes import Changes, carry_over
from streamds.loading.combining import combine
from streamds.loading.options import Options
from streamds.loading.progress import Progress
from streamds.loading.splits import keep_splits
from streamds.loading.state import (
    at_saved_versions,
    checked,
    corrections,
    recipe_differences,
    recipe_of,
    start_of,
    with_edits_marked,
)
from streamds.loading.upgrade import upgrade
from streamds.loading.weights import require_cursors, with_saved_weights
from streamds.order.lanes import lanes_of
from streamds.plan.cursors import mix_cursor
from streamds.plan.planner import Plan
from streamds.recipe.nodes import Recipe, mixture_of
from streamds.stages.batch.batch import Batch, FillerBatch, LastingBatch, as_torch


class RankLoader:
    """Hands one rank its items in the form that was asked for, and moves its ``progress`` as it does."""

    def __init__(self, recipe: Recipe, options: Options) -> None:
        self.progress = Progress(recipe, options)
        self.filler = False  # Whether the latest item was filler.

    def __iter__(self) -> Iterator[object]:
        return self.items()

    def items(
        self, on_start: Callable[[], bool] = lambda: False, after_peek: Callable[[], None] = lambda: None
    ) -> Iterator[object]:
        """The rest of the epoch. Nothing happens until an item is asked for, as frameworks call ``iter`` to check.

        Args:
            on_start: Returns whether a framework will build the batches anew.
            after_peek: May refuse the loop, once that has asked for a second item.
        """
        progress, peers = self.progress, self.progress.peers
        progress.find_rank()
        is_rebuilt, convert = on_start(), self._converter()
        (loop, has_moved_on), is_first = progress.begin_loop(), True
        try:
            while progress.active_loop is loop:
                began, epoch, world_size = time.perf_counter(), progress.current, progress.rank_info.world_size
                items, self.filler, is_last = progress.upcoming()
                if is_first:
                    items = items[:1]
                else:
                    peers.call_roll(is_last, has_moved_on)
                is_converted_late = len(items) > 1 and not is_rebuilt  # So that no one step pays for many.
                if convert is not None and not is_converted_late:
                    items = list(map(convert, items))
                if self.filler:
                    progress.counters.count("filler", 1)
                    items = [self._flagged_as_filler(items[0])]
                elif is_rebuilt:
                    items = [LastingBatch.of(item) if isinstance(item, Batch) else item for item in items]
                progress.counters.announce()
                meter, revision = progress.meter, progress.revision
                meter.wait_seconds += time.perf_counter() - began
                if is_last:
                    if is_first and peers.in_touch and not is_rebuilt:  # Lightning never asks for more than ``len``.
                        progress.peeked_at = replace(epoch.start, position=progress.position)
                    progress.finish_epoch(len(items))
                    yield from items
                    if is_first:
                        progress.peeked_at = None
                        after_peek()
                        peers.call_roll(True, has_moved_on)
                    epoch.linger()
                    return
                # The body calls nothing, so no interrupt comes between count and yield.
                for item in map(convert, items) if convert and is_converted_late else items:
                    progress.position += world_size
                    meter.steps += 1
                    yield item
                    if progress.revision != revision:
                        break
                if is_first:
                    is_first = False
                    peers.call_roll(False, has_moved_on)
                    after_peek()
            if progress.skipped_loop is not loop:
                raise StreamdsError("A newer iterator of this loader has begun. Build a Loader for each loop.")
        except (Exception, KeyboardInterrupt):
            if progress.active_loop is loop:
                progress.close()  # A message to or from a worker may have been cut short.
            raise
        finally:
            if progress.active_loop is loop:
                progress.end_loop()
            if progress.active_loop is None:
                peers.end_loop()

    def load(self, states: object, allow_changes: bool = False) -> Changes | None:
        """Go on from a state, or from a list of several ranks' states. One that is refused changes nothing."""
        progress = self.progress
        listed = [upgrade(state, progress.recipe.node) for state in checked(states)]
        saved = with_edits_marked(combine(listed), progress.recipe.node)
        if progress.options.lanes not in (None, saved["lanes"]):
            raise StreamdsError(
                f"The state has {saved['lanes']} lanes, but this loader has lanes={progress.options.lanes}. "
                "Lanes fix the order, so they cannot change: leave lanes= out."
            )
        node = with_saved_weights(progress.recipe.node, saved)
        keep_splits(node, saved["recipe"])
        recipes = saved["recipe"], recipe_of(node)
        differences = recipe_differences(*recipes)
        fixed = ([line for line in recipe if line[1] not in progress.free_verbs] for recipe in recipes)
        if not allow_changes and recipe_differences(*fixed):
            raise StreamdsError(
                f"The state is of another recipe: {'; '.join(differences)}. Build the same stream, or pass "
                "allow_changes=True to keep each source's place under the new one."
            )
        plan = Plan(at_saved_versions(node, saved["data"], strict=not allow_changes), saved["lanes"])
        for name, source in plan.sources.items():
            if name in saved["data"] and saved["data"][name][2] != source.reader.fingerprint:
                differences.append(f"{source.reader.url} holds other data")
        corrected = corrections(saved, plan.node)
        own_lanes = lanes_of(*progress.look_up_rank(), plan.lanes)
        if not differences and not corrected:
            require_cursors(saved, plan, own_lanes)
            progress.resume(plan, start_of(saved), listed, None)
            return None
        start, changes, old_names = carry_over(saved, plan, differences, corrected, own_lanes)
        progress.resume(plan, start, listed, {old: new for new, old in old_names.items()})
        notice(str(changes))
        return changes

    def stats(self) -> dict[str, object]:
        progress = self.progress
        progress.report_delivered()
        key = progress.position + progress.current.start.earlier_batches
        if (mixture := mixture_of(progress.plan.node)) and mixture.counts_tokens:
            clocks = [mix_cursor(cursor)["clock"] for _, cursor in progress.state()["cursors"].values()]
            key = sum(clocks) * progress.plan.lanes // max(len(clocks), 1)
        return {"epoch": progress.epoch, **progress.meter.report(key, progress.rank_info.world_size)}

    def _converter(self) -> Callable[[object], object] | None:
        progress = self.progress
        if progress.plan.batching is None or progress.options.format == "numpy":
            return None
        if progress.options.pin_memory:
            import torch
            from torch.utils.data._utils.pin_memory import pin_memory

            if torch.accelerator.is_available() and not torch.backends.mps.is_available():  # MPS cannot pin.
                return lambda batch: batch.pin_memory() if isinstance(batch, Batch) else pin_memory(batch)
            progress.counters.notices["pin_memory"] = (
                "pin_memory=True does nothing, since there is no GPU that needs it."
            )
        return as_torch

    def _flagged_as_filler(self, item: object) -> object:
        """A copy of a batch or a row with ``filler`` set. What a user's ``collate`` made is left as it is."""
        is_row = isinstance(item, dict) and self.progress.plan.batching is None
        return FillerBatch.of(item) if isinstance(item, dict) and (is_row or isinstance(item, Batch)) else item
