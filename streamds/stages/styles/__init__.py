"""The shapes of model input, one to a file. ``recipe/style.py`` explains them."""

from streamds.recipe.style import Style
from streamds.recipe.traits import Tokens
from streamds.stages.styles.causal import CAUSAL
from streamds.stages.styles.plain import PLAIN
from streamds.stages.styles.seq2seq import SEQ2SEQ

# What ``tokenize`` takes as ``style=``. A style that has a verb of its own is not listed.
STYLES: dict[str | None, Style] = {style.name: style for style in (SEQ2SEQ, CAUSAL, PLAIN)}


def style_of(tokens: Tokens | None) -> Style:
    """Ids that were stored, or that a user's function made, are plain."""
    return PLAIN if tokens is None else tokens.style
