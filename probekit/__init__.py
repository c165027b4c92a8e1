"""Tests whether a language model's self-report needs access to its hidden states.

docs/interface.md lists the public names. Each is imported when first used, so `import probekit` is instant.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from probekit.api.calibrating import calibrate as calibrate
    from probekit.api.extraction import extract as extract
    from probekit.api.probing import probe as probe
    from probekit.api.reviewing import review as review
    from probekit.api.studies import init as init
    from probekit.api.studies import run as run
    from probekit.data.items import read_items as read_items
    from probekit.errors import ProbekitError as ProbekitError
    from probekit.model.loading import load_model as load_model
    from probekit.model.loading import wrap_model as wrap_model
    from probekit.model.scoring import logprob as logprob
    from probekit.probes.logistic import fit_logistic as fit_logistic
    from probekit.stats.judge import judge as judge
    from probekit.stats.meta_d import meta_d_prime as meta_d_prime
    from probekit.store.probe_files import load_probe as load_probe

_HOMES = {
    "ProbekitError": "errors",
    "calibrate": "api.calibrating",
    "extract": "api.extraction",
    "fit_logistic": "probes.logistic",
    "init": "api.studies",
    "judge": "stats.judge",
    "load_model": "model.loading",
    "load_probe": "store.probe_files",
    "logprob": "model.scoring",
    "meta_d_prime": "stats.meta_d",
    "probe": "api.probing",
    "read_items": "data.items",
    "review": "api.reviewing",
    "run": "api.studies",
    "wrap_model": "model.loading",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'probekit' has no attribute {name!r}")
    return getattr(import_module(f"probekit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
