"""Solves u'' + u' / 2 + 9 u = 0, from u = 1 at rest, by training a network to be the solution."""

import numpy as np

import cudnnwrap as cw
import layers

STEPS = 1500
tanh = cw.ActivationMode.TANH
net = layers.Sequential(
    layers.Linear(1, 24),
    layers.Activation(tanh),
    layers.Linear(24, 24),
    layers.Activation(tanh),
    layers.Linear(24, 1),
)
trainer = layers.Adam(net.parameters())
schedule = layers.OneCycleLR(trainer, max_lr=0.02, total_steps=STEPS)


def u(t):
    """Meets both initial conditions, whatever the network gives."""
    return 1 + cw.tanh(t) ** 2 * net(2 * t - 2)


def derivative(function):
    """Each time affects only its own value, so one pass forward gives all slopes."""
    return lambda t: cw.jvp(function, (t,), (cw.ones_like(t),))[1]


@cw.jit
def step():
    t = cw.uniform((64, 1), 0, 2)
    residual = derivative(derivative(u))(t) + derivative(u)(t) / 2 + 9 * u(t)
    loss = (residual**2).mean()
    loss.backward()
    trainer.step()
    schedule.step()
    return loss


for _ in range(STEPS):
    loss = step()

times, frequency = np.linspace(0, 2, 101, dtype=np.float32)[:, None], np.sqrt(9 - 1 / 16)
exact = np.exp(-times / 4) * (
    np.cos(frequency * times) + np.sin(frequency * times) / (4 * frequency)
)
error = np.abs(u(cw.tensor(times)).numpy() - exact).max()
print(f"Squared residual {loss:.1e}; at most {error:.1e} from the exact solution")
assert error < 0.02
