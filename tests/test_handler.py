import subprocess
import sys
import threading
import warnings

import numpy as np
import pytest

import cudnnwrap as cw
from cudnnwrap.cuda.bindings import driver, library


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: cw.TensorDescriptor((2, 3), 0), TypeError, "DataType.FLOAT32.*got 0"),
        (lambda: cw.TensorDescriptor((2,), cw.TensorFormat.NCHW), TypeError, "DataType.BOOL"),
        (lambda: cw.TensorDescriptor((2, -3)), ValueError, "at least 1; got -3"),
        (lambda: cw.TensorDescriptor((2.5,)), TypeError, "must be an integer"),
        (lambda: cw.FilterDescriptor((2, 3)), ValueError, "3 to 5 dimensions"),
        (lambda: cw.ConvolutionDescriptor(stride=0), ValueError, "stride"),
        (lambda: cw.ConvolutionDescriptor(mode=1), TypeError, "CROSS_CORRELATION"),
        (lambda: cw.Handler("gpu"), ValueError, '"auto", "cpu", "cuda"'),
        (lambda: cw.Handler("cpu", math=True), TypeError, "MathType.TF32"),
    ],
)
def test_wrong_arguments_are_named(make, error, words):
    with pytest.raises(error, match=words) as caught:
        make()
    assert isinstance(caught.value, cw.Error)


def failing(error):
    def fail(*arguments):
        raise error

    return fail


def test_without_a_driver_only_auto_falls_back(monkeypatch):
    monkeypatch.setattr(driver, "import_driver", failing(cw.NoDeviceError("no NVIDIA driver")))
    with warnings.catch_warnings(action="error"):
        assert cw.Handler().device == "cpu"
    with pytest.raises(cw.NoDeviceError):
        cw.Handler("cuda")


def test_without_libraries_auto_names_the_install_command(monkeypatch):
    monkeypatch.setattr(driver, "import_driver", lambda: library.import_extra("cuda.absent"))
    with pytest.warns(UserWarning, match=r'pip install "\.\[cuda12\]"') as caught:
        assert cw.Handler().device == "cpu"
    assert len(caught) == 1


def test_auto_takes_a_gpu_and_names_it(fake_gpu):
    with cw.Handler() as h:
        assert h.device == "cuda:0" and "H100" in repr(h)
        assert h.info.versions["cudnn"].startswith("9.")
    with pytest.raises(cw.DeviceError, match="no cuda:7"):
        cw.Handler("cuda:7")


def test_entering_is_for_this_thread_and_leaving_closes(make_handler):
    default, seen = make_handler(), []
    cw.set_default_handler(default)
    try:
        with make_handler() as h:
            thread = threading.Thread(target=lambda: seen.append(cw.current_handler()))
            thread.start()
            thread.join()
            assert cw.current_handler() is h and seen == [default]
            kept = cw.tensor([1.0, 2.0]) * 2
            with pytest.raises(ValueError, match="two handlers"):
                kept + cw.Variable(1.0, handler=default)
        assert cw.current_handler() is default
    finally:
        cw.set_default_handler(None)
    h.close()
    assert kept.numpy().tolist() == [2, 4]
    for new_work in (lambda: kept + kept, lambda: h.allocate(8), h.create_stream):
        with pytest.raises(cw.StateError, match="closed"):
            new_work()


def test_float32_means_float32(make_handler):
    x = np.full((4, 32, 8, 8), 1 + 2.0**-12, np.float32)  # TF32 rounds this to 1
    with make_handler():
        assert cw.conv2d(x, np.ones((32, 32, 1, 1), np.float32)).numpy().min() > 32
        assert cw.matmul(x.reshape(-1, 64), np.ones((64, 64), np.float32)).numpy().min() > 64


def test_importing_loads_no_extra():
    heavy = "{'cuda.bindings', 'ml_dtypes', 'torch'}"
    program = f"import sys, layers; sys.exit(str({heavy} & set(sys.modules) or '') or 0)"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_interpreter_exits_cleanly_with_everything_open(device):
    fake_gpu = "from tests.fake_gpu import FakeGPU; hook = FakeGPU().installed(); hook.__enter__()"
    program = f"""
import cudnnwrap as cw
{fake_gpu if device == "fake_gpu" else ""}
cw.set_default_handler(cw.Handler({"cpu" if device == "cpu" else "cuda"!r}))
square = cw.jit(lambda x: x @ x)
kept = [square(cw.ones((4, 4))) for _ in range(3)]
kept.append(kept)
"""
    if device == "fake_gpu":
        pytest.importorskip("cuda.bindings")
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
