"""Ten families of convolutional networks from timm, for a training step like the zoo's.

python benchmarks/survey.py --import convnets timm_train
"""

import torch
import torch.nn.functional as F
from workloads import WORKLOADS
from zoo import images, train

FAMILIES = {
    "cspdarknet": "cspdarknet53",
    "efficientnet": "efficientnet_b0",
    "inception": "inception_v3",
    "mobilenetv3": "mobilenetv3_large_100",
    "regnet": "regnety_008",
    "repvgg": "repvgg_a2",
    "resnext": "resnext50_32x4d",
    "vgg": "vgg16_bn",
    "vovnet": "ese_vovnet39b",
    "xception": "legacy_xception",
}


def training(name):
    def build(device):
        import timm

        batch = images(device, 2, 64).float()
        labels = torch.randint(1000, (len(batch),), device=device)
        return train(device, timm.create_model(name), lambda m, x, y: F.cross_entropy(m(x), y), batch, labels)

    return build


WORKLOADS.update({f"{family}_train": ("timm_train", training(name)) for family, name in FAMILIES.items()})
