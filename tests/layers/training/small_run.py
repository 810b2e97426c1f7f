"""A short run of `fit`, which has every kind of state."""

import cudnnwrap as cw
import layers


def run(data, seed=0, batch_size=16, **options):
    cw.seed(seed)
    net = layers.Sequential(
        *(layers.Conv2d(1, 2, 3), layers.BatchNorm2d(2), layers.Dropout(), layers.Flatten()),
        layers.Linear(72, 3),
    )
    trainer = layers.Adam(net.parameters())
    options = {"schedule": layers.OneCycleLR(trainer, 0.01, 50), "progress": False, **options}
    return net, layers.fit(net, trainer, data[0], 3, batch_size, data[1], **options)
