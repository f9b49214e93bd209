"""The import path under which sampling/policies was released."""

import sys

from .sampling.policies import BUILT_IN, BasePolicy, Dico, Klass, Policy, defaults, dico, resolve, split

__all__ = ["BUILT_IN", "BasePolicy", "Dico", "Klass", "Policy", "defaults", "resolve", "split"]

sys.modules[f"{__name__}.dico"] = dico
