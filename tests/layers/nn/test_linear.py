"""Dense layers and embeddings. tests/parity compares their numbers with PyTorch's."""

import layers


def test_a_padding_row_stays_zero(h):
    table = layers.Embedding(4, 3, padding_idx=-1)
    table([0, 3, 0]).sum().backward()
    assert not table.weight.numpy()[3].any() and table.weight.numpy()[:3].all()
    assert table.weight.grad.numpy()[:, 0].tolist() == [2, 0, 0, 0]
