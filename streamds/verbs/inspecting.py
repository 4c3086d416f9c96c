"""The verbs that look at a stream, and those that hand all of it to another library."""

from typing import TYPE_CHECKING, Any, Self, cast

from streamds.arguments import one_of
from streamds.errors import StreamdsError
from streamds.inspection.column import Column, column
from streamds.inspection.reprs import describe_stream, never_failing
from streamds.verbs.base import Verbs

if TYPE_CHECKING:
    import pyarrow as pa

    from streamds.dataset import Dataset
    from streamds.inspection.preview import Preview
    from streamds.inspection.profile import Profile
    from streamds.stream import Stream


class InspectingVerbs(Verbs):
    def column(self, name: str, *, workers: int | None = None) -> Column:
        """One column: stored, nested (``"translation.en"``) or computed.

        ``workers`` is the number of threads for a stored column and of processes for a computed one. By default all
        cores are used where the data is large enough to gain from it.

        >>> import streamds as sds
        >>> sds.from_rows([{"text": "a"}, {"text": "abc"}]).tokenize("bytes").column("input_ids").lengths().max()
        4
        """
        return column(cast("Stream", self)._recipe, name, workers)

    def preview(self, n: int = 3, *, full: bool = False) -> "Preview":
        """The first rows as a model gets them: source, prompt, tokens, which are trained on and which were cut.

        Print the result, or let a notebook show it. Long values are shortened unless ``full``.

        >>> import streamds as sds
        >>> row = sds.from_rows([{"text": "abcd"}]).tokenize("bytes", max_length=3).preview(1).rows[0]
        >>> row.tokens, row.cut
        ({'input_ids': ['a', 'b', '</s>']}, {'text': ['c', 'd']})
        """
        from streamds.inspection.preview import preview

        return preview(cast("Stream", self)._recipe, n, full)

    def profile(self, sample: int | str | None = "16MiB") -> "Profile":
        """Token lengths, label balance, task shares, padding and the time of each stage.

        ``sample`` is how much to read: rows, stored bytes (then at most 100,000 rows), or None for the whole epoch.

        >>> import streamds as sds
        >>> profile = sds.from_rows([{"text": "a"}, {"text": "abcde"}]).tokenize("bytes").batch(2).profile()
        >>> profile.lengths[0].max, round(profile.padding, 2), profile.sampled
        (6, 0.33, False)
        """
        from streamds.inspection.profiling import profile

        return profile(cast("Stream", self)._recipe, sample)

    def with_format(self, format: str) -> Self:
        """Give each row's numbers, and lists of them, as ``"numpy"`` or ``"torch"`` values. Text stays text.

        >>> import streamds as sds
        >>> sds.from_rows([{"ids": [1, 2], "text": "Hi"}]).with_format("numpy")[0]
        {'ids': array([1, 2]), 'text': 'Hi'}
        """
        from streamds.stages.with_format import WithFormat

        if cast("Stream", self)._batching is not None:
            raise StreamdsError('with_format is for rows. For batches, use Loader(stream, format="numpy").')
        tokens = self._traits.tokens
        return self._then(WithFormat(one_of("format", format, ("numpy", "torch")), tokens.inputs if tokens else ()))

    def in_memory(self) -> "Dataset":
        """Run the stream once, and hold its rows in memory. Random choices are made once and kept.

        >>> import streamds as sds
        >>> len(sds.from_rows([{"n": 1}, {"n": 2}]).filter(lambda row: row["n"] > 1).in_memory())
        1
        """
        from streamds.dataset import Dataset
        from streamds.inspection.tables import in_memory

        return Dataset._from(in_memory(cast("Stream", self)._recipe))

    def to_arrow(self) -> "pa.Table":
        """All rows as a table, with label names in its metadata: ``ds.to_arrow()``."""
        from streamds.inspection.tables import to_arrow

        return to_arrow(cast("Stream", self)._recipe)

    def to_pandas(self, *, label_names: bool = True) -> Any:
        """All rows as a DataFrame: ``ds[:1000].to_pandas()``. Labels are categories, unless ``label_names=False``."""
        from streamds.inspection.tables import to_pandas

        return to_pandas(cast("Stream", self)._recipe, label_names)

    def to_polars(self, *, label_names: bool = True) -> Any:
        """All rows as a DataFrame: ``ds[:1000].to_polars()``. Labels are Enums, unless ``label_names=False``."""
        from streamds.inspection.tables import to_polars

        return to_polars(cast("Stream", self)._recipe, label_names)

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        from streamds.inspection.tables import arrow_stream

        return arrow_stream(cast("Stream", self)._recipe).__arrow_c_stream__(requested_schema)

    def __arrow_c_schema__(self) -> Any:
        # Without this DuckDB goes by ``schema``, whose types for computed and untyped columns are not the stream's.
        from streamds.inspection.tables import arrow_stream

        return arrow_stream(cast("Stream", self)._recipe).schema.__arrow_c_schema__()

    @never_failing
    def __repr__(self) -> str:
        return str(describe_stream(cast("Stream", self)._recipe))

    @never_failing
    def _repr_html_(self) -> str:
        return describe_stream(cast("Stream", self)._recipe)._repr_html_()
