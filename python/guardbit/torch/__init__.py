"""For PyTorch's models and loops. `guardbit.autocast` and `guardbit.diagnose` take them too."""

from ._adamw import AdamW
from ._check import check
from ._watch import watch

__all__ = ["AdamW", "check", "watch"]

AdamW.__module__ = __name__
