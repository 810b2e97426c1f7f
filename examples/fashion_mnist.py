"""Four convolutions on Fashion-MNIST: `python fashion_mnist.py FOLDER_OF_IDX_FILES`."""

import sys

import cudnnwrap as cw
import layers


def convolution(in_channels, out_channels):
    conv = layers.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
    return layers.Sequential(conv, layers.BatchNorm2d(out_channels), layers.ReLU())


def main(folder, epochs=10):
    cw.seed(0)
    train, test = layers.data.load(folder)
    net = layers.Sequential(
        *(convolution(1, 32), convolution(32, 32), layers.MaxPool2d(2)),
        *(convolution(32, 64), convolution(64, 64), layers.MaxPool2d(2)),
        *(layers.Flatten(), layers.Dropout(0.3), layers.Linear(64 * 7 * 7, 256), layers.ReLU()),
        *(layers.Dropout(0.3), layers.Linear(256, 10)),
    )
    trainer = layers.Adam(net.parameters())
    schedule = layers.OneCycleLR(trainer, 3e-3, epochs * train.batch_count(128))

    def loss(logits, labels):
        return cw.cross_entropy(logits, labels, label_smoothing=0.1)

    layers.fit(net, trainer, train, epochs, 128, loss=loss, schedule=schedule)
    print(f"Test accuracy {layers.accuracy(net, test):.2%}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else sys.exit(__doc__))
