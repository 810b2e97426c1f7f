"""Ready-made networks."""

from layers.models.imagenet import imagenet_preprocessing
from layers.models.resnet import ResNet, resnet18, resnet34, resnet50
from layers.models.small import cnn
from layers.models.vgg import VGG, vgg16, vgg19
from layers.models.wide import wide_resnet

__all__ = [
    "VGG",
    "ResNet",
    "cnn",
    "imagenet_preprocessing",
    "resnet18",
    "resnet34",
    "resnet50",
    "vgg16",
    "vgg19",
    "wide_resnet",
]
