"""What the dataset in stored/ holds. It was written by the first release and must never be written again."""

import datetime as dt
import uuid
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np

from tests.format.datasets import every_type, numbered

FOLDER = Path(__file__).parent / "stored"
_VALUES = [
    2**70,
    (1, "a"),
    np.arange(4, dtype="<f4").reshape(2, 2),
    Decimal("1.50"),
    dt.datetime(2020, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")),
    dt.date(2020, 2, 29),
    dt.time(1, 2, 3),
    dt.timedelta(days=-1, microseconds=5),
    uuid.UUID(int=5),
    {1: None},
]
ROWS = {
    # In version 1 the first 150, in three shards with blocks of 8 rows. Version 2 appends the rest.
    "train": [row | {"label": row["n"] % 2} for row in numbered(0, 200)],
    "types": every_type().to_pylist(),
    "values": [{"value": value} for value in _VALUES] + [{}],
    "parquet": numbered(0, 5),
}
FINGERPRINTS = {
    "train": "c96617dd05d8c73542e975082e87f090",
    "types": "3ff4196da6cbcd6f5457372ce3c04d49",
    "values": "414b7e811729828b9744ecdbab62b289",
    "parquet": "97acb9fdf69fff601bb66bc2b1181670",
}
