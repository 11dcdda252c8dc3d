"""Remove an active galaxy's nucleus and measure its host.

Each command of the `hostlight` program is a function of the same name here. They load on first
use, so importing the package does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hostlight.errors import InputError

if TYPE_CHECKING:  # For editors and type checkers, which do not run `__getattr__`.
    from hostlight.archives import download as download
    from hostlight.evaluation.demo import demo as demo
    from hostlight.evaluation.evaluate import evaluate as evaluate
    from hostlight.evaluation.report import report as report
    from hostlight.evaluation.studies import study as study
    from hostlight.fitting.fit import fit as fit
    from hostlight.inference.measure import measure as measure
    from hostlight.population.inference import infer_population as infer_population
    from hostlight.population.properties import derive_properties as derive_properties
    from hostlight.psf_building.build_psf import build_psf as build_psf
    from hostlight.training.finetune import finetune as finetune
    from hostlight.training.import_model import import_model as import_model
    from hostlight.training.simulate import simulate as simulate
    from hostlight.training.train import train as train

__version__ = "0.6.0"

_COMMANDS = {
    "build_psf": "psf_building.build_psf",
    "demo": "evaluation.demo",
    "derive_properties": "population.properties",
    "download": "archives",
    "evaluate": "evaluation.evaluate",
    "finetune": "training.finetune",
    "fit": "fitting.fit",
    "import_model": "training.import_model",
    "infer_population": "population.inference",
    "measure": "inference.measure",
    "report": "evaluation.report",
    "simulate": "training.simulate",
    "study": "evaluation.studies",
    "train": "training.train",
}
__all__ = ["InputError", "__version__"]
__all__.extend(_COMMANDS)


def __getattr__(name: str) -> Any:
    if name not in _COMMANDS:
        raise AttributeError(f"module 'hostlight' has no attribute {name!r}")
    return getattr(import_module(f"hostlight.{_COMMANDS[name]}"), name)


def __dir__() -> list[str]:
    return __all__
