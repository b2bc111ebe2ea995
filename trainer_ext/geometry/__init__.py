"""The geometries: ways to keep an update from changing what the model does on retained data."""

from geounlearn.trainer_ext.geometry.activation import Activation
from geounlearn.trainer_ext.geometry.base import Geometry
from geounlearn.trainer_ext.geometry.natural import Natural
from geounlearn.trainer_ext.geometry.paper import Paper
from geounlearn.trainer_ext.geometry.step import Step

GEOMETRIES: dict[str, type[Geometry]] = {
    "none": Geometry,
    "paper": Paper,
    "step": Step,
    "activation": Activation,
    "natural": Natural,
}
