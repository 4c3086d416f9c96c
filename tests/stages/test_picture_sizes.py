"""The text for a picture is found from a blank one of its size, which is grey if the processor accepts that."""

import pytest

from streamds.stages.media.processor import Processor
from tests.stages.processors import llava, noise, qwen2_vl, smolvlm


@pytest.mark.parametrize("family", [smolvlm, qwen2_vl, llava])
def test_a_blank_picture_gives_the_text_of_a_real_one(family):
    processor = Processor(family())
    assert processor._takes_grey
    for size in [(3, 3), (1, 40), (40, 3), (64, 64), (65, 129), (300, 77)]:
        assert processor.measure("image", noise(*size))[0] == processor._text("image", noise(*size))


def test_a_processor_that_needs_colour_gets_it(monkeypatch):
    kind = type(llava().image_processor)
    resize = kind.resize
    monkeypatch.setattr(kind, "resize", lambda self, image, **options: resize(self, image[[0, 1, 2]], **options))
    assert Processor(llava()).measure("image", noise(50, 20)) == ("<image>" * 4, 4)
