"""The frameworks whose modules are named. A new one is added here."""

from nnxprof.capture.frameworks.equinox import Equinox
from nnxprof.capture.frameworks.linen import LINEN
from nnxprof.capture.frameworks.nnx import Nnx
from nnxprof.capture.naming.framework import Framework

FRAMEWORKS: tuple[Framework, ...] = (Nnx(), LINEN, Equinox())
