from .fitted import fitted_units as fitted_units
from .fitted import normalize as normalize
from .gabor import gabor_units as gabor_units
from .gabor import gaussian_pool as gaussian_pool
from .normalization import NormalizationUnits as NormalizationUnits
from .normalization import normalization_units as normalization_units
from .torch_module import NormalizationModule as NormalizationModule
