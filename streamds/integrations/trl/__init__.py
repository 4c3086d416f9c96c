"""TRL's trainers for streams and datasets. Rows are tokenized as they are read, and each checkpoint keeps its place."""

from streamds.errors import StreamdsError, needs_extra

try:
    import trl
except ImportError as error:
    raise StreamdsError(needs_extra("This integration", "trl")) from error

# The trainers rely on private parts of TRL, and prepare rows as it does. Another release could differ in silence.
if not trl.__version__.startswith(("1.20.", "1.21.")):
    raise StreamdsError(f'streamds cannot work with TRL {trl.__version__}. Run: pip install "trl==1.21.*"')

from streamds.integrations.trl.grpo import GRPOTrainer
from streamds.integrations.trl.preferences import DPOTrainer, KTOTrainer, RewardTrainer
from streamds.integrations.trl.sft import SFTTrainer

__all__ = ["DPOTrainer", "GRPOTrainer", "KTOTrainer", "RewardTrainer", "SFTTrainer"]
