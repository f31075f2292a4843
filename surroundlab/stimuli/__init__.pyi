from .gratings import describe_gratings as describe_gratings
from .gratings import draw_gratings as draw_gratings
from .layouts import LAYOUTS as LAYOUTS
from .layouts import Display as Display
from .layouts import Surround as Surround
from .export import export_layouts as export_layouts
from .export import to_png as to_png
from .export import to_psychopy as to_psychopy
