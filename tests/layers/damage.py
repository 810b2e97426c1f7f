"""A Hypothesis strategy that damages a file as a bad disk or a broken download would."""

from hypothesis import strategies as st

_BYTES = st.binary(max_size=4) | st.sampled_from([b"\0\0\0\0", b"\xff\xff\xff\xff", b"\x7f", b"9"])


@st.composite
def damaged(draw, whole, within=200):
    """Cut short, or with bytes changed, added or dropped: as often as not `within` its header."""
    data = bytearray(whole)
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, within) | st.integers(0, len(whole)))
        new = draw(_BYTES)
        data[at : at + draw(st.sampled_from([len(new)] * 5 + [0, 4, len(whole)]))] = new
    return bytes(data)
