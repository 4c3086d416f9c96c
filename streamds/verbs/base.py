"""What every group of verbs may rely on."""

from typing import Self

from streamds.recipe.stage import Stage
from streamds.recipe.traits import Traits


class Verbs:
    @property
    def _traits(self) -> Traits:
        raise NotImplementedError

    def _then(self, stage: Stage) -> Self:
        """This stream followed by ``stage``. A ``Dataset`` stays one if the stage keeps rows one for one."""
        raise NotImplementedError
