"""The import path under which sampling/policies was released."""

import sys

from .sampling.policies import STEPWISE, BasePolicy, Dico, Klass, Policy, defaults, dico, resolve, split

__all__ = ["BUILT_IN", "BasePolicy", "Dico", "Klass", "Policy", "defaults", "resolve", "split"]

BUILT_IN = STEPWISE  # as released, each of them runs on any model

sys.modules[f"{__name__}.dico"] = dico
