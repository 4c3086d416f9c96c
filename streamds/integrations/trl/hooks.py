"""What the trainers rely on inside TRL, and the refusal of a release in which that has moved."""

from collections.abc import Iterable, Iterator, Mapping

import datasets
import pyarrow as pa
import trl

from streamds.errors import StreamdsError, notice
from streamds.loader import Loader
from streamds.stream import Stream

_TESTED_RELEASE = "1.21"


def moved(what: str) -> StreamdsError:
    return StreamdsError(
        f"streamds cannot work with TRL {trl.__version__}: {what}. Upgrade streamds, or install the release that it "
        f'was written for: pip install "trl=={_TESTED_RELEASE}.*"'
    )


def require_hooks(owner: object, names: Iterable[str]) -> None:
    """``owner`` is a module, a class or an instance of TRL's."""
    for name in names:
        if not hasattr(owner, name):
            raise moved(f"{getattr(owner, '__name__', type(owner).__name__)} has no {name}")


def point_out_untested_release() -> None:
    if not trl.__version__.startswith(("1.20.", f"{_TESTED_RELEASE}.")):
        notice(
            f"rows are prepared as TRL {_TESTED_RELEASE} prepares them, and this is TRL {trl.__version__}. An option "
            "for the data that only this release has would have no effect."
        )


class StandIn(datasets.Dataset):
    """Takes a stream's place while a trainer is built, since TRL accepts only its own datasets and reads one row."""

    def __init__(self, stream: Stream | Loader, first_row: Mapping[str, object]) -> None:
        self.stream, self._first_row = stream, first_row
        super().__init__(pa.table({"row": [0]}), fingerprint="streamds")

    def __iter__(self) -> Iterator[Mapping[str, object]]:
        yield self._first_row

    @property
    def column_names(self) -> list[str]:
        return list(self._first_row)

    def map(self, *arguments: object, **options: object) -> "StandIn":
        raise moved("its trainer prepares the dataset elsewhere than in _prepare_dataset")


# The modules that subclass these import this one first.
require_hooks(trl, ("SFTTrainer", "DPOTrainer", "KTOTrainer", "RewardTrainer", "GRPOTrainer"))
