"""The usual training step."""

import cudnnwrap as cw


def training_step(net, trainer):
    def step(images, labels):
        loss = cw.cross_entropy(net(images), labels)
        loss.backward()
        trainer.step()
        return loss

    return step
