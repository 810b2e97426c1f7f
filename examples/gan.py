"""A Wasserstein GAN with a gradient penalty (Gulrajani and others, 2017) learns to draw clothes."""

import cudnnwrap as cw
import layers

NOISE, PENALTY_WEIGHT = 32, 10


def networks():
    generator = layers.Sequential(
        layers.Linear(NOISE, 32 * 7 * 7),
        layers.Reshape(32, 7, 7),
        layers.BatchNorm2d(32),
        layers.ReLU(),
        layers.ConvTranspose2d(32, 16, 4, stride=2, padding=1),
        layers.BatchNorm2d(16),
        layers.ReLU(),
        layers.ConvTranspose2d(16, 1, 4, stride=2, padding=1),
        layers.Tanh(),
    )
    critic = layers.Sequential(  # no batch norm: the penalty is on each image's own gradient
        layers.Conv2d(1, 16, 4, stride=2, padding=1),
        layers.LeakyReLU(0.2),
        layers.Conv2d(16, 32, 4, stride=2, padding=1),
        layers.LeakyReLU(0.2),
        layers.Flatten(),
        layers.Linear(32 * 7 * 7, 1),
    )
    return generator, critic


def gradient_penalty(critic, real, fake):
    """How far the norm of the critic's gradient is from 1, between real and fake images."""
    between = real + cw.uniform((len(real), 1, 1, 1)) * (fake - real)
    gradient = cw.grad(lambda x: critic(x).sum())(between)
    return ((cw.sqrt((gradient**2).sum(axis=(1, 2, 3)) + 1e-12) - 1) ** 2).mean()


def main(steps=1500, batch_size=32, path="gan.png"):
    images = cw.tensor(layers.data.sample()[0].images)
    generator, critic = networks()
    generator_trainer = layers.Adam(generator.parameters(), lr=1e-3, betas=(0.5, 0.9))
    critic_trainer = layers.Adam(critic.parameters(), lr=2e-3, betas=(0.5, 0.9))

    @cw.jit
    def step():
        real = images[cw.randint(len(images), shape=batch_size)] / 127.5 - 1
        fake = generator(cw.normal((batch_size, NOISE)))
        distance = critic(real).mean() - critic(fake).mean()
        penalty = gradient_penalty(critic, real, fake)
        critic_trainer.backward(PENALTY_WEIGHT * penalty - distance)
        critic_trainer.step()
        generator_trainer.backward(-critic(fake).mean())
        generator_trainer.step()
        return distance, penalty

    for number in range(1, steps + 1):
        distance, penalty = step()
        if number % 100 == 0 or number == steps:
            print(f"step {number}: distance {distance:.3f}, penalty {penalty:.3f}")
    cw.to_image(generator.eval()(cw.normal((64, NOISE))), value_range=(-1, 1)).save(path)
    print(f"wrote {path}")


if __name__ == "__main__":
    main()
