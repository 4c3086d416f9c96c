"""Each suite is a function from the ``Bench`` to a ``Report``. Here they are by name, in the order of a whole run."""

SUITES = {
    "sst2": "epochs",
    "novels": "epochs",
    "rows": "epochs",
    "t5": "epochs",
    "chat": "epochs",
    "multilingual": "epochs",
    "images": "epochs",
    "start": "start",
    "map_style": "map_style",
    "workers": "workers",
    "wait": "wait",
    "resume": "resume",
    "padding": "padding",
    "tables": "tables",
    "post_training": "post_training",
    "cloud": "cloud",
    "convert": "convert",
    "columns": "columns",
    "scale": "scale",
    "cluster": "cluster",
}
