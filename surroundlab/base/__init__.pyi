from .errors import InputError as InputError
from .errors import MissingExtraError as MissingExtraError
from .errors import SurroundlabError as SurroundlabError
from .parallel import map_work as map_work
from .parallel import running as running
from .parameters import FunctionPopulation as FunctionPopulation
from .population import Field as Field
from .population import Population as Population
