from . import base as base
from . import cnn_probe as cnn_probe
from . import data as data
from . import experiments as experiments
from . import fitting as fitting
from . import models as models
from . import observer_fitting as observer_fitting
from . import observers as observers
from . import report as report
from . import statistics as statistics
from . import stimuli as stimuli
from .base.dynamics import average_window as average_window
from .base.errors import InputError as InputError
from .base.errors import SurroundlabError as SurroundlabError
from .base.parallel import running as running
from .base.parameters import FunctionPopulation as FunctionPopulation
from .base.population import Field as Field
from .base.population import Population as Population

__version__: str
