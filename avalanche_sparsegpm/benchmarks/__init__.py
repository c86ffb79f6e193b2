"""Benchmarks and networks. Each benchmark is an ordinary Avalanche scenario."""

from .cifar100 import cifar100_classes, cifar100_shift, split_cifar100
from .image_folders import image_folder_shift, superdog40
from .mnist_permuted import permuted_mnist
from .mnist_rotated import rotated_mnist
from .mnist_split import split_mnist
from .models import MLP, AlexNet, MultiHeadAlexNet
from .resnet import ResNet18
from .swiss_roll_data import swiss_roll

__all__ = [
    "MLP",
    "AlexNet",
    "MultiHeadAlexNet",
    "ResNet18",
    "cifar100_classes",
    "cifar100_shift",
    "image_folder_shift",
    "permuted_mnist",
    "rotated_mnist",
    "split_cifar100",
    "split_mnist",
    "superdog40",
    "swiss_roll",
]
