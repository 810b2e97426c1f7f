"""The `augment` option, and one epoch's random changes to pictures and their masks."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from layers.data.errors import DataError
from layers.data.finishing import moved, moved_masks
from layers.data.images import LazyArray, as_picture
from layers.data.preprocessing import MODES, Region, resize_and_crop, resized, resized_mask
from layers.data.protocol import Batch
from layers.data.stored import take_rows
from layers.data.threads import for_each
from layers.data.transforms import ColorJitter, MixUp, RandomResizedCrop
from layers.state import Array

Transform = str | RandomResizedCrop | ColorJitter | MixUp | Callable[..., Any]
Augment = bool | Transform | Collection[Transform]

_FLIP_AND_CROP = "flip", "crop"
_BY_NAME: dict[str, Transform] = {
    "resized_crop": RandomResizedCrop(),
    "color_jitter": ColorJitter(0.4, 0.4, 0.4, 0.1),
    "mixup": MixUp(),
}
_SIDE_OVER_SHIFT = 8
"""A crop shifts a picture by up to an eighth of its side: 4 pixels of 32, as usual for CIFAR."""
_LEAST_PIXELS_FOR_THREADS = 96 * 96
"""On smaller pictures, threads would only contend for the interpreter's lock."""


def augmentation_steps(augment: Augment, masks: bool = False) -> tuple[Transform, ...]:
    """The `augment` option, checked, for pictures with or without masks."""
    if isinstance(augment, bool):
        return _FLIP_AND_CROP if augment else ()
    given: Any = [augment] if isinstance(augment, str | Mapping) or callable(augment) else augment
    given = [*given] if isinstance(given, Collection) else [given]
    others = [_BY_NAME.get(x, x) if isinstance(x, str) else x for x in given]
    others = [step for step in others if not (isinstance(step, str) and step in _FLIP_AND_CROP)]
    for step in others:
        if step in (RandomResizedCrop, ColorJitter, MixUp):
            raise DataError(f"augment takes {step.__name__}(...), not the class itself")
        if callable(step):
            _require_signature(
                step, ("image", "mask", "generator") if masks else ("image", "generator")
            )
        elif not isinstance(step, RandomResizedCrop | ColorJitter | MixUp):
            raise DataError(
                f"augment must be True, False or some of {(*_FLIP_AND_CROP, *_BY_NAME)}, a "
                f"RandomResizedCrop, a ColorJitter, a MixUp and functions; got {step!r}"
            )
    for kind in (RandomResizedCrop, MixUp):
        if sum(isinstance(step, kind) for step in others) > 1:
            raise DataError(f"augment may have only one {kind.__name__}; got {augment!r}")
    if len(others) > 1 and not isinstance(augment, Sequence):
        raise DataError(f"augment must be a list, since its order matters; got {augment!r}")
    return (*(name for name in _FLIP_AND_CROP if name in given), *others)


def needs_full_pictures(steps: Sequence[Transform]) -> bool:
    """Whether the steps do better with the pictures as they were before resizing."""
    return any(isinstance(step, RandomResizedCrop) for step in steps)


class Augmentation:
    """One epoch's random changes, or none without a generator.

    All are drawn at once and belong to a sample, so batches can be skipped and shared among ranks.
    The order is: the resized crop, "crop", "flip", colour jitter and functions as listed, mixup.

    Attributes:
        deferred: the draws of the last steps, which are left to `PictureFinish`: mixup, and "crop"
            and "flip" unless colour jitter or a function follows them.
    """

    def __init__(
        self,
        steps: Sequence[Transform],
        shape: tuple[int, ...],
        generator: np.random.Generator | None,
    ) -> None:
        count, margins = shape[0], np.array(shape[2:]) // _SIDE_OVER_SHIFT
        self._aspect = shape[3] / shape[2]
        self._in_threads = shape[2] * shape[3] >= _LEAST_PIXELS_FOR_THREADS
        self.deferred: dict[str, Array] = {}
        self._moves: Array | None = None
        self._resized_crop: tuple[RandomResizedCrop, Array] | None = None
        self._edits: list[tuple[Any, Any]] = []
        if generator is None:
            return
        # Checkpoints resume with these draws, so their order must not change.
        moves = np.zeros((count, 3), np.int32)
        if "flip" in steps:
            moves[:, 2] = generator.random(count) < 0.5
        if "crop" in steps:
            # One bound gives the same draws as two equal ones, in half the time.
            bounds = 2 * (margins[0] if margins[0] == margins[1] else margins) + 1
            moves[:, :2] = generator.integers(0, bounds, (count, 2)) - margins
        for step in steps:
            if isinstance(step, RandomResizedCrop):
                self._resized_crop = step, generator.random((count, 4))
            elif isinstance(step, MixUp):
                weights = generator.beta(step.alpha, step.alpha, count)
                self.deferred["weights"] = weights.astype(np.float32)
            elif isinstance(step, ColorJitter):
                self._edits.append((step, step._draw(count, generator)))
            elif callable(step):
                self._edits.append((step, int(generator.integers(1 << 63))))
        if "flip" in steps or "crop" in steps:
            if self._edits:
                self._moves = moves
            else:
                self.deferred["moves"] = moves

    @property
    def defers_all(self) -> bool:
        """Whether `images` gives the stored pixels as they are."""
        return self._resized_crop is None and not self._edits

    def images(self, images: Array | LazyArray, samples: Array) -> Array:
        """The pixels of these samples, after the steps that are not deferred."""
        return self._edited(self._moved(images, samples), None, samples)

    def images_and_masks(
        self, images: Array | LazyArray, masks: Array | LazyArray, own: Array, samples: Array
    ) -> Batch:
        """Like `images` for the samples in `own`, with the masks of all `samples`."""
        labels = self._moved(masks, samples)
        if not any(callable(step) for step, _ in self._edits):
            return self.images(images, own), labels
        # A function may change a mask by what its picture shows, so it needs all of them.
        labels = labels.astype(np.int64)
        pixels = self._edited(self._moved(images, samples), labels, samples)
        return pixels[positions(own, samples)], labels

    def _moved(self, source: Array | LazyArray, samples: Array) -> Array:
        """New (n, C, H, W) pictures or (n, H, W) masks, cropped, shifted and flipped."""
        cropped: Array = self._cropped(source, samples)
        if self._moves is not None and source.ndim == 4:
            cropped = moved(cropped, self._moves[samples], 0)
        elif self._moves is not None:
            cropped = moved_masks(cropped, self._moves[samples])
        return cropped

    def _cropped(self, source: Array | LazyArray, samples: Array) -> Array:
        if self._resized_crop is None:
            return source[samples] if isinstance(source, LazyArray) else take_rows(source, samples)
        crop, draws = self._resized_crop
        regions = [crop._region(each, self._aspect) for each in draws[samples]]
        if isinstance(source, LazyArray):
            return source.read(samples, regions)
        result = take_rows(source, samples)

        def zoom(n: int) -> None:
            if result.ndim == 3:
                result[n] = resized_mask(result[n], result.shape[1], result.shape[2], regions[n])
            else:
                result[n] = _zoomed(result[n], regions[n])

        self._for_each(zoom, len(samples))
        return result

    def _edited(self, images: Array, masks: Array | None, samples: Array) -> Array:
        """Apply colour jitter and the user's functions, in place."""
        for step, draws in self._edits:
            if callable(step):
                self._call(step, draws, [images] if masks is None else [images, masks], samples)
            else:
                self._jitter(step, draws[samples], images)
        return images

    def _jitter(self, jitter: ColorJitter, draws: Array, images: Array) -> None:
        if self._in_threads:
            self._for_each(lambda n: jitter._apply(images[n, None], draws[n, None]), len(images))
        else:
            jitter._apply(images, draws)

    def _call(
        self, function: Callable[..., Any], seed: int, arrays: list[Array], samples: Array
    ) -> None:
        def call(n: int) -> None:
            # Copies, since the function may keep its arguments or return views of them.
            given = [array[n].copy() for array in arrays]
            returned = function(*given, np.random.default_rng([seed, samples[n]]))
            for array, result in zip(arrays, _checked_results(function, given, returned)):
                array[n] = result

        self._for_each(call, len(samples))

    def _for_each(self, function: Callable[[int], None], count: int) -> None:
        for_each(function, count, self._in_threads)


def positions(own: Array, samples: Array) -> Array:
    """Where each of `own` is in `samples`."""
    order = np.argsort(samples)
    return order[np.searchsorted(samples, own, sorter=order)]


def _zoomed(pixels: Array, region: Region) -> Array:
    """A region of (C, H, W) pixels, resized to the whole's size."""
    channels, height, width = pixels.shape
    if pixels.dtype == np.uint8 and channels in MODES:
        return resize_and_crop(as_picture(pixels), channels, height, width, region)
    bands = [resized(Image.fromarray(x), height, width, region) for x in pixels.astype(np.float32)]
    rounded: Array = np.rint(np.clip(bands, 0, np.iinfo(pixels.dtype).max))
    return rounded


def _name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _require_signature(function: Callable[..., Any], arguments: tuple[str, ...]) -> None:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        raise DataError(
            f"augment: {_name_of(function)} must take ({', '.join(arguments)}), and draw its "
            "random numbers from that NumPy generator, so that a run can be resumed"
        ) from None
    except ValueError:  # a compiled function may have no signature
        pass


def _checked_results(function: Callable[..., Any], given: list[Array], returned: Any) -> list[Any]:
    """What a user's function returned, as an image or an image and a mask like those it got."""
    results = [*returned] if len(given) == 2 and isinstance(returned, tuple | list) else [returned]
    if not (
        [x.shape if isinstance(x, np.ndarray) else None for x in results]
        == [x.shape for x in given]
        and results[0].dtype == given[0].dtype
        and results[-1].dtype.kind in "iu"
    ):
        wanted, got = (" and ".join(map(_described, some)) for some in (given, results))
        raise DataError(
            f"augment: {_name_of(function)} must return what it was given, {wanted}; got {got}. "
            "Clip and round any fractions, and convert them with .astype(image.dtype)"
        )
    return results


def _described(value: Any) -> str:
    is_array = isinstance(value, np.ndarray)
    return f"{value.dtype} of shape {value.shape}" if is_array else type(value).__name__
