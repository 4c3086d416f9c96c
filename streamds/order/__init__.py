"""The order of rows, as pure functions of integers. Any change to a result here needs a new ``ORDER_VERSION``.

A *pass* reads every row of a source once. Repeats may nest, so a *turn* names a pass by its number in each repeat, from
the outermost in. A *position* is a place in the order in which something is read, and not a row's number in its file.
A *layout* is what a whole epoch reads, and a *route* what one lane reads of that. A route leads to *pieces*, which are
ranges of positions in one pass over one source, and a piece is read a *window* of blocks at a time.

Take 10 rows, repeated twice, on 2 lanes. The layout repeats a ``SourcePass``, and has 20 positions. Lane 1's route
has 10, and leads to two pieces: positions 5 to 9 of turn (0,), and then positions 5 to 9 of turn (1,).
"""

ORDER_VERSION = 1
