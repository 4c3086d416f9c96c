"""The order of rows, as pure functions of integers. Any change to a result here needs a new ``ORDER_VERSION``."""

ORDER_VERSION = 1
