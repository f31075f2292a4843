from .layer_mixture import flexible_layer as flexible_layer
from .layer_normalization import DivisiveNormalization as DivisiveNormalization
from .layer_normalization import normalize_layer as normalize_layer
from .layer_units import LayerUnits as LayerUnits
from .layer_units import probe as probe
from .layers import Network as Network
from .networks import load_network as load_network
from .networks import pan_alexnet as pan_alexnet
