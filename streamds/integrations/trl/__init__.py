"""TRL's trainers for streams and datasets. Rows are tokenized as they are read, and each checkpoint keeps its place."""

from streamds.errors import StreamdsError

try:
    import trl  # noqa: F401
except ImportError as error:
    raise StreamdsError('This needs TRL. Install it with: pip install "streamds[trl]"') from error

from streamds.integrations.trl.grpo import GRPOTrainer
from streamds.integrations.trl.preferences import DPOTrainer, KTOTrainer, RewardTrainer
from streamds.integrations.trl.sft import SFTTrainer

__all__ = ["DPOTrainer", "GRPOTrainer", "KTOTrainer", "RewardTrainer", "SFTTrainer"]
