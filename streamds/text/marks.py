"""The marks that are put into text on its way through a template, to be found again in what the template writes.

Each is made of lone surrogates, which no real text holds. Several can be in one text, so no two share a character.
"""

PLACEHOLDER_EDGE = "\ud800"  # On both sides of a message's number, in place of its text: ``chat/columns.py``.
PIECE_EDGE = "\ud802"  # On both sides of a number, at each end of a piece of a conversation: ``chat/pieces.py``.
BLANK = "\ud803\udbfe"  # What a template writes for a ``Blank``: ``chat/blanks.py``.
QUOTED = "\udbff\ud801"  # Inside a special token's text that a message spells: ``stages/tokenize/chat.py``.
BAR = "\udbfc"  # For PromptSource's ``|||``, so that a row may hold that text: ``templates/promptsource.py``.
END_OF_CHOICES = "\udbfd"  # Between PromptSource's answer choices and the rest of its template.
