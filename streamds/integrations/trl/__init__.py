"""TRL's trainers for streams and datasets. Rows are tokenized as they are read, and each checkpoint keeps its place."""

from streamds.errors import StreamdsError, needs_extra

try:
    import trl  # noqa: F401
except ImportError as error:
    raise StreamdsError(needs_extra("This integration", "trl")) from error

from streamds.integrations.trl.grpo import GRPOTrainer
from streamds.integrations.trl.preferences import DPOTrainer, KTOTrainer, RewardTrainer
from streamds.integrations.trl.sft import SFTTrainer

__all__ = ["DPOTrainer", "GRPOTrainer", "KTOTrainer", "RewardTrainer", "SFTTrainer"]
