"""The update of a whole group in one program, and of its parameters one by one."""

import numpy as np
import pytest

import cudnnwrap as cw
import layers

SHAPES = (3, 4), (4,), (4,), ()
TRAINERS = {
    "Adam": lambda params: layers.Adam(params, lr=0.1),
    "SGD": lambda params: layers.SGD(params, lr=0.1, momentum=0.9, dampening=0.5),
    "Adagrad": lambda params: layers.Adagrad(params, lr=0.1, lr_decay=0.5),
}


def step(trainer, parameters, rng):
    for parameter in parameters:
        parameter.grad = rng.standard_normal(parameter.shape, np.float32)
    trainer.step()


def variables(shapes=SHAPES):
    return [cw.Variable(np.ones(shape, np.float32)) for shape in shapes]


@pytest.mark.parametrize("make", TRAINERS.values(), ids=TRAINERS)
def test_a_parameter_without_a_gradient_changes_no_bit_of_the_others(cpu, make):
    def trained(others):
        parameters, rng = variables(), np.random.default_rng(0)
        trainer = make([*others, *parameters])
        for _ in range(3):
            step(trainer, parameters, rng)
        assert all(x.item() == 1 for x in others)
        return [x.numpy().tobytes() for x in parameters]

    frozen = cw.Variable(1.0, requires_grad=False)
    assert trained([]) == trained([cw.Variable(1.0)]) == trained([frozen])


def test_a_step_is_one_program(cpu):
    parameters = variables()
    step(layers.Adam(parameters), parameters, np.random.default_rng(0))
    context = cpu._tensor_context
    assert (len(context.programs.values()), len(context.ops.values())) == (1, 0)


def test_a_new_choice_of_parameters_needs_no_new_program(cpu):
    parameters, rng = variables([(4,)] * 4), np.random.default_rng(0)
    trainer, programs = layers.Adam(parameters), cpu._tensor_context.programs
    for parameter in parameters:
        step(trainer, [parameter], rng)
    count = len(programs.values())
    for chosen in parameters[:2], parameters[1:], parameters[::2]:
        step(trainer, chosen, rng)
    assert len(programs.values()) == count
    assert trainer.param_groups[0].steps.tolist() == [3, 3, 3, 2]
