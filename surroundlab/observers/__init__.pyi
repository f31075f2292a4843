from .catalog import BUILT_IN as BUILT_IN
from .catalog import DEFAULT_COLUMNS as DEFAULT_COLUMNS
from .catalog import fitted_observer as fitted_observer
from .catalog import scrambled_fit as scrambled_fit
from .loading import calibrated_observer as calibrated_observer
from .loading import load_observer as load_observer
from .observer import Observer as Observer
