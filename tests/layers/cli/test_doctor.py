import cudnnwrap as cw
from cudnnwrap.cuda import survey
from cudnnwrap.cuda.bindings import driver, library
from layers.cli import main
from tests.test_handler import failing


def test_a_healthy_gpu(fake_gpu, capsys):
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    for words in (
        "cuda:0: NVIDIA H100",
        "sm_90",
        "libcudnn.so.9",
        "convolution on cuda:0",
        "All is well",
    ):
        assert words in printed


def test_no_gpu_is_no_problem(monkeypatch, capsys):
    monkeypatch.setattr(
        driver, "import_driver", failing(cw.NoDeviceError("there is no NVIDIA driver"))
    )
    assert main(["doctor"]) == 0
    assert "convolution on cpu" in capsys.readouterr().out
    assert main(["doctor", "--device", "cuda"]) == 1


def test_a_missing_library_is_named_with_its_fix(fake_gpu, monkeypatch, capsys):
    missing = failing(
        cw.MissingLibraryError(f"the cudnn library is missing; {library.INSTALL_HINT}")
    )
    with monkeypatch.context() as patch:
        found = library.open_library
        patch.setattr(
            library, "open_library", lambda name: (missing if name == "cudnn" else found)(name)
        )
        assert main(["doctor"]) == 1
    assert "Problem: the cudnn library is missing; install" in capsys.readouterr().out


def test_mismatched_versions_are_named(fake_gpu, monkeypatch):
    monkeypatch.setitem(survey._LIBRARIES, "cudnn", lambda: ("8.9.7", "old/libcudnn.so", "99"))
    different, driver_too_old, cudnn_too_old = cw.survey().problems
    assert "different CUDA versions" in different and "cudnn 99" in different
    assert "update the driver" in driver_too_old and "8.9.7 is older than 9" in cudnn_too_old
